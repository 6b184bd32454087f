"""The errors that oddfleet raises. Each says what happened, where, and what to do."""


class Error(Exception):
    """The base of all of oddfleet's errors. Raised as itself, it means a mistake that the user can mend."""


class PeerError(Error):
    """Another rank failed, died or froze. The cause is in the message, and the mistake is not this rank's."""


class Retry(Exception):
    """Asks all ranks to drop the present attempt and make another. It never reaches the user."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class NoGraph(Error):
    """The loss does something that a layout which captures it can't follow."""
