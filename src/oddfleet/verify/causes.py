"""From a difference and the clues of both runs to its likely causes."""

from collections.abc import Sequence

from oddfleet.rows.fingerprint import alike
from oddfleet.verify.compare import Gap
from oddfleet.verify.record import Record
from oddfleet.verify.rounding import LOW_PRECISIONS
from oddfleet.verify.verdict import Cause

_ADVICE = {
    "unseeded_model": "The runs start from different weights. Call torch.manual_seed before you build the model.",
    "unseeded_data": (
        "The runs got different data. Seed the dataset and the loader alike on every rank, with no DistributedSampler "
        "and nothing that depends on the number of ranks."
    ),
    "lossy_sync": "The sync {sync} is lossy, so a difference is expected. Check the rest with --sync exact.",
    "random_layers": (
        "The loss is random, as with dropout, and each rank draws other numbers. That does no harm. If it is dropout, "
        "check the rest with --no-dropout."
    ),
    "sum": "The loss is a sum over rows. Return their mean.",
    "count": (
        "The loss is a mean over terms of which rows have different numbers, such as labelled tokens. Return "
        "(mean, count) with the number of its terms."
    ),
    "coupled": (
        "Rows depend on each other in the loss, or it adds means with different counts: use oddfleet.all_rows. Or the "
        "first dimension is time: put rows first."
    ),
    "microbatch_statistics": (
        "The batch runs in microbatches, and BatchNorm or a balance loss takes its statistics from each alone. Run it "
        "in one pass, or use GroupNorm or LayerNorm."
    ),
    "buffer": "A pass changes the buffer {name} by what is no mean or sum over rows. Use oddfleet.all_rows there.",
    "update": (
        "The loss and the gradient's norm agree, and the update doesn't. Look for a learning rate or an edit of the "
        "weights that depends on the ranks."
    ),
    "low_precision": "It may be rounding in {precision}, though more than is usual. Try the script once in float32.",
    "unknown": (
        "None of the usual ones. Look for a loss that keeps state between calls, or for code that depends on the rank. "
        "If it passes with --layout data, the fault is oddfleet's."
    ),
}


def likely_causes(alone: Record, ranks: Sequence[Record], differences: Sequence[Gap]) -> list[Cause]:
    """Of one trainer's differences. With none, as after a failure, only what the data give away."""
    first = [gap for gap in differences if gap.step == differences[0].step]
    steps = len(alone.batches) if not first else max(1, first[0].step)  # Later batches may follow from a difference.
    other_data = any(has_other_data(alone, rank, steps) for rank in ranks)
    warned = [text for record in (alone, *ranks) for text in record.warnings]
    found = {"unseeded_model": bool(first) and first[0].step == 0, "unseeded_data": other_data}
    if first:
        found |= {
            "lossy_sync": alone.is_lossy,
            "random_layers": alone.is_random,
            alone.flaw: bool(alone.flaw),
            "microbatch_statistics": any("statistics from each alone" in text for text in warned),
        }
    if first and not any(found.values()):
        found = {
            "buffer": all(gap.name in alone.buffers for gap in first),
            "update": all(gap.is_of_tensor and gap.name not in alone.buffers for gap in first),
            "low_precision": alone.precision in LOW_PRECISIONS,
        }
        found["unknown"] = not any(found.values())
    facts = {"sync": alone.sync, "precision": alone.precision, "name": first[0].name if first else ""}
    return [Cause(name, _ADVICE[name].format(**facts)) for name, holds in found.items() if holds]


def has_other_data(alone: Record, other: Record, steps: int) -> bool:
    """In its datasets, or in the batches of so many first steps."""
    pairs = [
        *zip(alone.datasets, other.datasets, strict=False),
        *zip(alone.batches[:steps], other.batches, strict=False),
    ]
    return not all(alike(a, b) for a, b in pairs)
