"""The errors that oddfleet raises. Each says what happened, where, and what to do."""

from collections.abc import Iterable


class Error(Exception):
    """The base of all of oddfleet's errors. Raised as itself, it means a mistake that the user can mend."""


class PeerError(Error):
    """Another rank failed, died or froze. The cause is in the message, and the mistake is not this rank's."""


class NoGraph(Error):
    """The loss does something that a layout which captures it can't follow."""


class MismatchError(Error):
    """Some `ranks` have other data, settings or files than the run, so an elastic run goes on without their machines.

    Without `ranks`, it is only known that the ranks can't work together, and the machines that came last have to go.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
