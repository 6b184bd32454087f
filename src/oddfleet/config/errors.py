"""The errors that oddfleet raises. Each says what happened, where, and what to do."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args


class Error(Exception):
    """The base of all of oddfleet's errors. Raised as itself, it means a mistake that the user can mend."""


class PeerError(Error):
    """Another rank failed, died or froze. The cause is in the message, and the mistake is not this rank's."""


class NoRoom(Error):
    """A plan needs more memory than its ranks have."""


class NoGraph(Error):
    """The loss does something that a layout which captures it can't follow."""


class MismatchError(Error):
    """Some `ranks` have other data, settings or files than the run, so an elastic run goes on without their machines.

    Without `ranks`, it is only known that the ranks can't work together, and the machines that came last have to go.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


# Why the ranks drop an attempt at a batch and make another. Causes are values, which travel between ranks as JSON.

Phase = Literal["training", "evaluation", "prediction"]


@dataclass(frozen=True)
class OutOfMemory:
    phase: Phase

    def __str__(self) -> str:
        return "memory"


@dataclass(frozen=True)
class CouplesSamples:
    """The loss called `all_rows`, which needs all ranks in the same microbatch."""

    phase: Phase

    def __str__(self) -> str:
        return f"all_rows in {self.phase}"


@dataclass(frozen=True)
class SharesStatistics:
    """A layer asked for statistics of the whole batch, so the ranks must run their microbatches in lockstep."""

    phase: Phase

    def __str__(self) -> str:
        return f"statistics of all rows in {self.phase}"


@dataclass(frozen=True)
class NeedsExpertWeights:
    def __str__(self) -> str:
        return "a call that reads the weights of experts"


@dataclass(frozen=True)
class GraphRefused:
    """The loss did something that the layout's graph can't follow, and another layout stands ready."""

    reason: str

    def __str__(self) -> str:
        return "another layout"


@dataclass(frozen=True)
class UnsafeSplit:
    """A pass showed that the batch must be split in another way, and no finer than `level` of `data.splitting`."""

    level: int
    reason: str

    def __str__(self) -> str:
        return "another way to split the batch"


@dataclass(frozen=True)
class NeedsTotals:
    """The loss needs sums over the whole batch, which is in several microbatches. A first pass must collect them."""

    def __str__(self) -> str:
        return "sums over the whole batch"


@dataclass(frozen=True)
class NoTerms:
    """A microbatch whose count was read only after its backward had none, so its gradients may be 0 / 0."""

    def __str__(self) -> str:
        return "a microbatch without labels"


@dataclass(frozen=True)
class NewPath:
    """A stage without a graph met something that its dry run had not, in the microbatch that begins at `sample`."""

    sample: int
    needs: str = ""
    """As JSON, what it read and did not have."""

    def __str__(self) -> str:
        return "another path through the model"


@dataclass(frozen=True)
class StaleGraph:
    """A step ran the graph of the step before, and the loss turned out to have another."""

    def __str__(self) -> str:
        return "a graph that has changed"


Cause = (
    OutOfMemory
    | CouplesSamples
    | SharesStatistics
    | NeedsExpertWeights
    | GraphRefused
    | UnsafeSplit
    | NeedsTotals
    | NewPath
    | NoTerms
    | StaleGraph
)
_CAUSES = {kind.__name__: kind for kind in get_args(Cause)}


class Replan(Exception):
    """Asks all ranks to drop the present attempt, adapt to the cause, and try again. It never reaches the user."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


def encode_cause(cause: Cause) -> list[Any]:
    return [type(cause).__name__, asdict(cause)]


def decode_cause(encoded: list[Any]) -> Cause:
    name, fields = encoded
    cause: Cause = _CAUSES[name](**fields)
    return cause
