"""`make_schedule`: any kind of schedule, by its name."""

from oddfleet.spec.errors import Error
from oddfleet.spec.options import check_positive
from oddfleet.spec.schedule.auto import auto_schedule
from oddfleet.spec.schedule.costs import Costs
from oddfleet.spec.schedule.named import named_schedule
from oddfleet.spec.schedule.orders import KINDS, Schedule


def make_schedule(kind: str, stages: int, microbatches: int, costs: Costs, warmup: int | None = None) -> Schedule:
    """`warmup` is the number of forwards that the first chunk runs before its first B.

    Only `auto` reads the costs, and raises if nothing fits their memory. Whether another kind fits, `simulate` says.
    """
    if kind not in KINDS:
        raise Error(f"Unknown schedule '{kind}'. The schedules are {', '.join(KINDS)}.")
    for name, count in (("stages", stages), ("microbatches", microbatches), ("warmup", warmup)):
        check_positive(name, count, whole=True)
    if kind == "auto":
        return auto_schedule(microbatches, costs, warmup)
    return named_schedule(kind, stages, microbatches, warmup)
