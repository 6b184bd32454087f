"""Running a rank's rows as passes that fit its memory.

Where a pass holds collectives (BatchNorm, `all_rows`, gathered weights), the ranks go in lockstep: they agree on the
number of passes, and a rank that has no rows for one runs it on a stand-in row, with no weight.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from oddfleet.comm.group import Group
from oddfleet.layouts.data.batch_norm import global_statistics, uses_batch
from oddfleet.rows.batch import Batch
from oddfleet.rows.coupling import gather_rows, gathering
from oddfleet.rows.memory import RowLimit, free_caches
from oddfleet.rows.sharing import Sharing, shared_by
from oddfleet.spec.errors import Error, Retry
from oddfleet.spec.shares import Split, cut, rows_of

T = TypeVar("T")

_SHARING = "statistics of all rows in "


class Pass(NamedTuple):
    rows: range
    stand_in: bool
    last: bool

    @property
    def own_rows(self) -> int:
        return 0 if self.stand_in else len(self.rows)


def passes_of(batch: Batch, rows: range, count: int) -> list[Pass]:
    parts = cut(rows, count) if count else []
    return [Pass(some or batch.held[:1], not some, index == count - 1) for index, some in enumerate(parts)]


def require_one_pass(count: int) -> None:
    if count > 1:
        raise Error(
            f"all_rows needs the batch in one pass, and this one takes {count}. Raise microbatch_size or leave it "
            "out; if memory is the limit, use fewer rows, or shares that spare the full device."
        )


class StatisticsWarning:
    """Says once, on the main rank, that microbatches don't share their statistics."""

    def __init__(self, group: Group) -> None:
        self._is_due = group.rank == 0

    def __call__(self, topic: str, count: int) -> None:
        if count > 1 and self._is_due:
            self._is_due = False
            warnings.warn(
                f"The batch runs as {count} microbatches, and {topic} takes its statistics from each alone. For "
                "those of the whole batch, use fewer rows, or more devices.",
                stacklevel=3,
            )


class Passes:
    def __init__(self, group: Group, model: nn.Module, limit: RowLimit, lockstep: bool) -> None:
        self.coupled: set[str] = set()
        """The kinds of work (training, evaluation, prediction) in which `all_rows` has been seen."""
        self._group, self._limit, self._lockstep = group, limit, lockstep
        self.sharing: set[str] = set()
        """And those in which `sharing` has."""
        self._norms = {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}
        self._warn = StatisticsWarning(group)

    def run(
        self, kind: str, batch: Batch, split: Split, group: Group, work: Callable[[Pass], T], at_least_one: bool
    ) -> list[T]:
        """`group` is those that work on the batch together."""
        mine = rows_of(split, self._group.rank)
        norms = {name: layer for name, layer in self._norms.items() if uses_batch(layer)}
        count = max(
            math.ceil(len(mine) / self._limit.rows(batch, kind, cautious=kind not in self.coupled)), at_least_one
        )
        if together := bool(self._lockstep or norms or kind in self.coupled | self.sharing):
            count = max(group.exchange("the start of the passes", count))
        if norms:
            self._warn("BatchNorm", count)

        def share(stand_in: bool, topic: str) -> Sharing:
            if not together and group.size > 1:
                raise Retry(_SHARING + kind)
            self._warn(topic, count)
            return Sharing(group, stand_in)

        results = []
        for this in passes_of(batch, mine, count):
            with (
                self._limit.trying(batch, len(this.rows), kind),
                global_statistics(group, norms, this.stand_in),
                gathering(self._gatherer(kind, group, this, count)),
                shared_by(functools.partial(share, this.stand_in)),
            ):
                results.append(work(this))
        return results

    def recover(self, reasons: set[str]) -> None:
        self.sharing |= {reason.removeprefix(_SHARING) for reason in reasons if reason.startswith(_SHARING)}
        self.coupled |= reasons & {"training", "evaluation", "prediction"}
        free_caches(self._group.device)

    def _gatherer(self, kind: str, group: Group, this: Pass, count: int) -> Callable[[Tensor], Tensor]:
        def gather(x: Tensor) -> Tensor:
            if kind not in self.coupled:
                raise Retry(kind)
            require_one_pass(count)
            return x if group.size == 1 else gather_rows(group, x[:0] if this.stand_in else x)

        return gather
