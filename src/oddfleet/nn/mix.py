"""Running experts on the tokens that chose them: out[t] = Σⱼ weights[t, j] · expert[choices[t, j]](tokens[t]).

A pair is one choice of one token, numbered t · k + j. A choice equal to the number of experts goes to none.
"""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

Runs = Mapping[int, Tensor]
"""The pairs of each expert that is to run."""


def runs_of(choices: Tensor, experts: int) -> dict[int, Tensor]:
    """Of the experts that have a pair."""
    flat = choices.flatten()
    loads = torch.bincount(flat, minlength=experts + 1).tolist()
    parts = flat.argsort(stable=True).split(loads)
    return {expert: parts[expert] for expert in range(experts) if loads[expert]}


def mix(out: Tensor, tokens: Tensor, weights: Tensor, runs: Runs, call: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Add these runs' part of the sum to `out`. `call(expert, tokens)` runs one expert."""
    pairs = torch.cat([tokens.new_empty(0, dtype=torch.long), *runs.values()])
    rows, sizes = pairs // weights.shape[1], [len(run) for run in runs.values()]
    # Of all ways to gather rows, only this one's gradient is the same from run to run on every device.
    inputs, scales = F.embedding(rows, tokens), weights.flatten()[pairs, None]
    if not runs:  # Backward must still reach what came before, where other ranks may wait for this one.
        return out + (inputs.sum() + scales.sum()).to(out.dtype)
    parts = inputs.unsafe_split_with_sizes(sizes)  # So that an expert may change its own part in place.
    for expert, x, scale, places in zip(runs, parts, scales.split(sizes), rows.split(sizes), strict=True):
        out.index_add_(0, places, (call(expert, x) * scale).to(out.dtype))
    return out
