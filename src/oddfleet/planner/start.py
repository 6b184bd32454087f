"""The layout with which a trainer starts. Under `auto` it holds until the first batch, and often beyond."""

from oddfleet.layouts.protocol import MOST_COPIES
from oddfleet.planner.arrangement import Arrangement, Means
from oddfleet.spec.options import Auto, Data, LayoutOptions
from oddfleet.spec.sharded import Sharded

_SMALL_BYTES = 16_000_000  # Of weights and activations. Such a step takes milliseconds under any layout,
_QUICK_SECONDS = 0.1  # unless its gradients take longer than this.


def first_layout(means: Means) -> tuple[LayoutOptions, bool]:
    """The layout with which a trainer starts, and whether the first batch may change it."""
    wished, shares, group = means.settings.layout, means.settings.shares, means.group
    if not isinstance(wished, Auto):
        return wished, False
    budgets = [means.budgets[rank] for rank in wished.working_ranks(group.size)]
    needed_bytes = max(group.exchange("the stored bytes", _stored_bytes(means, min(budgets))))
    on_cpus = all(member.device == "cpu" for member in group.members)
    if needed_bytes <= min(budgets) or (on_cpus and len(budgets) == 1):
        # Fixed shares promise the same bits in every run, so there nothing measured may choose.
        return instead(wished, Data), shares is None and len(budgets) > 1
    if shares or (on_cpus and needed_bytes > sum(budgets)):  # Which says at once if it doesn't fit.
        return instead(wished, Sharded if means.holdings.finest_cut() != "none" else Data), False
    return wished, True


def is_worth_weighing(means: Means, present: Arrangement, rows: int) -> bool:
    """All ranks ask, and under `data` they have rehearsed a batch of so many rows."""
    size_bytes = sum(p.nbytes for p in means.holdings.parameters.values()) + rows * present.planner.row_bytes
    is_slight = size_bytes < _SMALL_BYTES and present.planner.transfer_seconds < _QUICK_SECONDS
    return not all(means.group.exchange("the size of a step", is_slight and isinstance(present.options, Data)))


def instead(wished: LayoutOptions, kind: type[LayoutOptions]) -> LayoutOptions:
    return kind(activations=wished.activations, ranks=wished.ranks)


def _stored_bytes(means: Means, plenty_bytes: int) -> int:
    """Trying the optimizer takes a moment, so a bound will do where that is within the budgets."""
    most_bytes = MOST_COPIES * sum(parameter.nbytes for parameter in means.holdings.parameters.values())
    return most_bytes if most_bytes <= plenty_bytes else sum(means.holdings.stored_bytes().values())
