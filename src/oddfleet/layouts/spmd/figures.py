"""What the search is told of the fleet: the user's own figures where there are any, and else measured ones."""

import math

from oddfleet.layouts.context import Context
from oddfleet.layouts.spmd.search.prices import Figures
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import UNEVEN_COLLECTIVES, Collective
from oddfleet.spec.spmd import SPMD

_LATENCY_SECONDS = 2e-4  # Where only the bandwidth is given.
_PROBE_SECONDS = (0.02, 1.0)
_USUAL_FLOPS_PER_SECOND = 3e10  # Only to judge how long a measurement the model is worth.


def find_figures(options: SPMD, context: Context, step_flops: float, largest_bytes: int) -> Figures:
    """All ranks call it alike. Replicas are laid out alike, so each place in them is as weak as its weakest rank."""
    group, ranks = context.group, context.replica.size
    if options.gflops is not None:
        speeds = written_speeds(options, group.size, ranks)
    elif ranks == 1:
        speeds = context.probe.speeds(_PROBE_SECONDS[0])
    else:
        shortest, longest = _PROBE_SECONDS
        speeds = context.probe.speeds(min(max(step_flops / _USUAL_FLOPS_PER_SECOND, shortest), longest))
    if options.mbit is not None or ranks == 1:
        collectives = ideal_collectives(ranks, options.mbit or math.inf, _LATENCY_SECONDS)
    else:
        measured = context.probe.collectives(context.replica, largest_bytes)
        reports = group.exchange("the collectives", [[c.latency_seconds, c.bytes_per_second] for c in measured])
        collectives = {
            each.name: Collective(each.name, max(latency for latency, _ in theirs), min(rate for _, rate in theirs))
            for each, *theirs in zip(measured, *reports, strict=True)
        }
    if options.latency_ms is not None:
        collectives = {n: Collective(n, options.latency_ms / 1e3, c.bytes_per_second) for n, c in collectives.items()}
    free = [room.budget_bytes - room.overhead_bytes for room in context.probe.rooms()]
    slowest, smallest = (tuple(map(min, context.by_place(values))) for values in (speeds, free))
    return Figures(slowest, smallest, collectives, options.collectives)


def written_speeds(options: SPMD, fleet_size: int, replica_size: int) -> tuple[float, ...]:
    given = options.flops_per_second()
    if len(given) not in (1, replica_size, fleet_size):
        raise Error(
            f"The option gflops of spmd has {len(given)} speeds for {fleet_size} rank{'s' * (fleet_size > 1)}. Give "
            "one a rank, or one for all."
        )
    return given * (fleet_size // len(given))


def ideal_collectives(ranks: int, mbit: float, latency_seconds: float) -> dict[str, Collective]:
    """On links that each send and receive at that rate."""
    rate = mbit * 1e6 / 8 * ranks / max(ranks - 1, 1)  # Of the whole tensor, of which a rank keeps its own part.
    rates = {"all_reduce": rate / 2, "all_to_all": rate} | dict.fromkeys(UNEVEN_COLLECTIVES, rate)
    return {name: Collective(name, latency_seconds, rate) for name, rate in rates.items()}
