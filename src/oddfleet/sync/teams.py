"""A sync for a model that is split. Each piece is synced by the team of ranks that hold it, one of each replica.

Several ranks of one replica may hold a piece too. If they work on different rows, they are replicas of it like any
others, and its team is the whole fleet. Otherwise their gradients are parts of one, and are first summed exactly.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece
from oddfleet.spec.fleet import Collective
from oddfleet.spec.profile import Profile
from oddfleet.spec.syncs import Exact
from oddfleet.spec.tally import Tally, merged
from oddfleet.sync.exact import ExactSync
from oddfleet.sync.protocol import Sync


class Repeats(Protocol):
    """What a layout says of its pieces, and of those that several ranks of one replica hold."""

    data_parallel: bool
    already_summed: Collection[str]
    offloaded: bool


class _Team:
    """A sync among some ranks, to which it seems that they are all, and that each piece has a name of its own."""

    def __init__(self, sync: Sync, size: int) -> None:
        self.sync, self._ranks = sync, tuple(range(size))
        self.trained: dict[Piece, Piece] = {}
        self.tallies: list[Tally] = []

    def seen(self, piece: Piece) -> Piece:
        return self.trained.get(piece) or dataclasses.replace(piece, name=piece.label, ranks=self._ranks)

    def begin(self, pieces: Sequence[Piece], factor: float, seed: int) -> None:
        self.trained = {piece: self.seen(piece) for piece in pieces}
        self.sync.begin(list(self.trained.values()), factor, seed)


class Teams(Sync):
    def __init__(self, make: Callable[[Group], Sync], group: Group, replica: Group, repeats: Repeats) -> None:
        self._repeats = repeats
        self._replica, self._replicas = replica, group.size // replica.size
        counterparts = group.among(range(replica.rank, group.size, replica.size))
        alone = counterparts.size == 1 < group.size  # Then there is nothing to save by a lossy sync.
        self._across = _Team(ExactSync(Exact(), counterparts) if alone else make(counterparts), counterparts.size)
        self._fleet = _Team(make(group), group.size) if repeats.data_parallel and replica.size > 1 else None
        self._inside = _Team(ExactSync(Exact(), replica), replica.size)
        self._teams = [self._across, *([self._fleet] if self._fleet else [])]
        self.local = any(team.sync.local for team in self._teams)
        self.sends_gradients = any(team.sync.sends_gradients for team in self._teams)
        self.peers = replica if self.local else group
        # A gradient is complete at other points of the passes on other ranks. NCCL needs one order for all that the
        # layout and the teams launch, so there the teams send only once the passes are over, one after the other.
        self._overlaps = replica.size == 1 or not group.uses_nccl

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        for team in [*self._teams, self._inside]:
            team.sync.prepare(profile, link)

    def begin(self, pieces: Sequence[Piece], factor: float, seed: int) -> None:
        for team in self._teams:
            team.begin([piece for piece in pieces if self._team_of(piece) is team], factor, seed)
        summed = self._repeats.already_summed
        inside = [piece for piece in self._across.trained if self._is_repeated(piece) and piece.name not in summed]
        if inside or self._inside.trained:
            self._inside.begin(inside, factor, seed)

    def counted(self, count: float) -> None:
        if self._fleet or self._replica.size == 1:
            (self._fleet or self._across).sync.counted(count)

    def add(self, piece: Piece, last_pass: bool) -> None:
        team = self._inside if piece in self._inside.trained else self._team_of(piece)
        if piece in team.trained:
            team.sync.add(team.trained[piece], last_pass and self._overlaps)

    def finish(self, tally: Tally) -> list[Tally]:
        across = self._across
        if self._replica.size == 1:
            across.tallies = across.sync.finish(tally)
            return across.tallies
        if self._fleet:  # First, since other ranks may be waiting for what its last gradients start.
            self._fleet.tallies = self._fleet.sync.finish(dataclasses.replace(tally))
        if self._inside.trained:
            self._inside.sync.finish(Tally(rows=1))
            for piece in self._inside.trained:
                across.sync.add(across.trained[piece], True)
        whole = merged([Tally(**fields) for fields in self._replica.exchange("the end of its passes", vars(tally))])
        if self._fleet and self._fleet.sync.local:
            self._to_own_mean(self._fleet, tally, whole)
        across.tallies = across.sync.finish(whole)
        return across.tallies if self.local and not whole.rows else _by_rank(across.tallies)

    def gradient_weight(self, share: float) -> float:
        return self._across.sync.gradient_weight(share)

    def conclude(
        self, tallies: list[Tally], updated: bool, state: Sequence[Piece], unstepped: Collection[str]
    ) -> list[list[Tally]]:
        known = [
            team.sync.conclude(team.tallies, updated, self._seen_by(team, state), unstepped) for team in self._teams
        ]
        return [_by_rank(step) for step in known[0]]

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        return {name: value for team in self._teams for name, value in team.sync.diagnostics(detailed).items()}

    def settle(self) -> None:
        for team in self._teams:
            team.sync.settle()

    @contextlib.contextmanager
    def agreed(self, state: Sequence[Piece]) -> Iterator[dict[str, float]]:
        with contextlib.ExitStack() as stack:
            distances = [stack.enter_context(team.sync.agreed(self._seen_by(team, state))) for team in self._teams]
            yield {name: value for found in distances for name, value in found.items()}

    def state_dict(self) -> dict[str, Any]:
        state = self._across.sync.state_dict()
        return state | {"of the fleet": more} if (more := self._fleet and self._fleet.sync.state_dict()) else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._across.sync.load_state_dict(state)
        if self._fleet:
            self._fleet.sync.load_state_dict(state.get("of the fleet", {}))

    def _is_repeated(self, piece: Piece) -> bool:
        return len(piece.ranks) > self._replicas

    def _team_of(self, piece: Piece) -> _Team:
        return self._fleet if self._fleet and self._is_repeated(piece) else self._across

    def _seen_by(self, team: _Team, pieces: Sequence[Piece]) -> list[Piece]:
        if not team.sync.local:  # Only those look at the weights.
            return []
        return [team.seen(piece) for piece in pieces if self._team_of(piece) is team]

    def _to_own_mean(self, team: _Team, own: Tally, whole: Tally) -> None:
        """The trainer divides by the replica's count, and these pieces step by the mean over this rank's rows."""
        weight = team.sync.gradient_weight(own.rows / (whole.rows or 1)) / self.gradient_weight(1)
        for piece in team.trained:
            if piece.tensor.grad is not None:
                piece.tensor.grad = piece.tensor.grad * (own.count and weight * whole.count / own.count)


def _by_rank(tallies: list[Tally]) -> list[Tally]:
    return [Tally(**fields) for tally in tallies for fields in tally.parts] or tallies
