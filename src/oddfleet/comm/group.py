"""`Group`: all ranks of one trainer, or some of them, numbered from 0. All groups of a trainer fail together."""

import contextlib
import copy
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from torch.distributed import Work

from oddfleet.comm.communicator import Communicator, Posted
from oddfleet.comm.connections import Message
from oddfleet.comm.hierarchical import HierarchicalAllReduce, Polled
from oddfleet.comm.process_group import ProcessGroup, Route
from oddfleet.config.errors import Cause, Error, Replan
from oddfleet.config.fleet import Sites, backend_of, nccl_islands, sites_by_label
from oddfleet.timer import Stopwatch

__all__ = ["BACKGROUND", "BLOCKING", "Group", "Posted"]

T = TypeVar("T")

_UNANNOUNCED_BYTES = 48_000
_LARGE = "\0 a large message follows"

# Two, since a pass's collectives may come before a bucket on one rank and after it on another. NCCL forbids that, so
# a pass that runs beside buckets sends only the host's tensors, and one that sends a GPU's has the buckets wait.
BLOCKING = "blocking"
BACKGROUND = "background"


class Group:
    def __init__(self, communicator: Communicator, ranks: Sequence[int] | None = None) -> None:
        self._communicator = communicator
        self._ranks = tuple(ranks or range(len(communicator.members)))
        self._audience = communicator.audience(self._ranks)
        self.rank = self._ranks.index(communicator.rank)
        self.size = len(self._ranks)
        self.members = tuple(communicator.members[rank] for rank in self._ranks)
        self.device = communicator.device
        self.backend = backend_of(self.members)
        self.timeline = communicator.timeline
        self.span = communicator.timeline.span
        self.sites: Sites = (tuple(range(self.size)),)
        self.far = False
        """Whether the links between its sites have a long delay."""
        self._all_reducers: dict[str, HierarchicalAllReduce] = {}
        self._relayed_since = communicator.failures
        communicator.routes |= self._routes(dict.fromkeys((BLOCKING, BACKGROUND), range(self.size)))

    @property
    def bytes_sent(self) -> int:
        """By this rank, in all its groups. So are the next three."""
        return self._communicator.bytes_sent

    @property
    def messages_sent(self) -> int:
        return self._communicator.messages_sent

    @property
    def waited_seconds(self) -> float:
        return self._communicator.waited_seconds

    @property
    def failures(self) -> int:
        """Each one ends all transfers that were under way."""
        return self._communicator.failures

    @property
    def in_call(self) -> bool:
        return self._communicator.current_call is not None

    @property
    def uses_nccl(self) -> bool:
        """Whether any two of its ranks can."""
        return len(nccl_islands(self.members)) < self.size

    def alone(self) -> "Group":
        """A group of this rank only, which retries without troubling the others."""
        communicator = self._communicator.alone(self.device)
        communicator.timeline = self.timeline
        return Group(communicator)

    def twin(self) -> "Group":
        """All ranks again, on the CPU and with connections of their own, for another thread. All ask at once."""
        return Group(self._communicator.twin())

    def on_host(self) -> "Group":
        """The same ranks and process groups, for tensors in the host's memory."""
        group = copy.copy(self)
        group.device = torch.device("cpu")
        group._all_reducers = {}
        return group

    def among(self, ranks: Iterable[int]) -> "Group":
        """The group of some ranks, this one included. They all ask at once, and no others need to.

        It numbers them in the order given, unless they are all.
        """
        chosen = [self._ranks[rank] for rank in ranks]
        if len(chosen) in (1, self.size):
            return self if len(chosen) == self.size else self.alone()
        group = Group(self._communicator, chosen)
        site_of = {self._ranks[rank]: site for site in self.sites for rank in site}
        group.sites = sites_by_label([site_of[rank] for rank in chosen])
        group.far = self.far and len(group.sites) > 1
        group.open_process_groups({})
        return group

    @contextlib.contextmanager
    def briefly_among(self, ranks: Iterable[int]) -> Iterator["Group"]:
        """`among` those ranks, for a while. The process groups that are opened meanwhile are closed again."""
        before = set(self._communicator.routes)
        group = self.among(ranks)
        yield group
        if group is not self and group.size > 1:
            self._communicator.close_process_groups(group._ranks, self._communicator.routes.keys() - before)

    def close_subgroups(self) -> None:
        """Give up every group that `among` has made of the whole fleet. All ranks ask at once."""
        self._communicator.close_process_groups(
            self._ranks, [name for name, route in self._communicator.routes.items() if route.audience]
        )

    def name(self, rank: int) -> str:
        """As the user knows it."""
        return self._communicator.name(self._ranks[rank])

    def process_group(self, name: str) -> ProcessGroup:
        return self._communicator.process_groups[self._audience + name]

    def open_process_groups(self, ranks: Mapping[str, Sequence[int]], *, on_host: bool = False) -> None:
        """More process groups, each among some ranks. All ranks ask for the same ones."""
        self._communicator.open_process_groups(self._ranks, self._routes(ranks, on_host))

    def sum_by_sites(self, process_group: str, *, on_host: bool = False) -> None:
        """From now on, sums on this process group cross the slow links once, if there are any. All ranks ask at once.

        Where there are none, but only some ranks can use NCCL, those of each host sum among themselves first.
        """
        sites = self.sites
        if len(sites) == 1 and self.backend != "nccl" and not on_host:
            island_of = {rank: island for island in nccl_islands(self.members) for rank in island}
            sites = sites_by_label([(member.host, island_of[rank]) for rank, member in enumerate(self.members)])
        if process_group not in self._all_reducers and (self.far or 1 < len(sites) < self.size):
            all_reducer = HierarchicalAllReduce(process_group, sites, self.rank)
            if inside := all_reducer.inside_process_groups():
                self.open_process_groups(inside, on_host=on_host)
                self.open_process_groups(all_reducer.process_groups_between(), on_host=True)
            self._all_reducers[process_group] = all_reducer

    def start_sum(self, process_group: str, tensor: torch.Tensor) -> Work:
        """Begin to sum a contiguous tensor over all ranks, in place. `wait` finishes it."""
        all_reducer = self._all_reducers.get(process_group)
        if all_reducer is None:
            self.count_sum(tensor)
            return self.process_group(process_group).all_reduce(tensor)
        self.advance()
        self.count(all_reducer.bytes_sent(tensor.nbytes))
        all_reducer.start(tensor, self.process_group, result := Polled(self.advance))
        return result

    def advance(self) -> None:
        """Pass sums on from site to site, as far as is possible without waiting."""
        for all_reducer in self._all_reducers.values():
            if self._relayed_since != self.failures:
                all_reducer.fail(RuntimeError("its process groups were closed after a failure"))
            all_reducer.advance()
        self._relayed_since = self.failures

    def stopwatch(self) -> Stopwatch:
        """For the time that this rank's device works."""
        return Stopwatch(self.device, lambda: self._communicator.waited_seconds)

    def count(self, bytes_sent: int) -> None:
        """Of one message or collective."""
        self._communicator.bytes_sent += bytes_sent
        self._communicator.messages_sent += bytes_sent > 0

    def count_sum(self, tensor: torch.Tensor) -> None:
        """Of an all-reduce."""
        self.count(2 * tensor.nbytes * (self.size - 1) // self.size)

    def call(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Something that all ranks do. If it raises on one, it raises on the others, with that cause."""
        return self._communicator.call(name)

    def agree_on_causes(self, cause: Cause) -> set[Cause]:
        """After a `Replan`: end all transfers, and give every rank's cause. `restart` must follow."""
        return {cause} if self._audience else self._communicator.agree_on_causes(cause)

    def restart(self, causes: Collection[Cause]) -> None:
        """Open the process groups afresh for another attempt."""
        if self._audience:  # That takes all ranks, and the others may be at any point.
            raise Error(
                f"A pass had to be repeated (for {', '.join(map(str, causes))}), which a replica of several ranks "
                "can't do under a local sync. Lower microbatch_size, or use a sync under which all ranks step together."
            )
        self._communicator.restart(causes)

    def retrying(self, attempt: Callable[[], T], recover: Callable[[set[Cause]], None] | None = None) -> T:
        """Repeat `attempt` while any rank raises `Replan`, for work that leaves nothing to undo."""
        while True:
            try:
                return attempt()
            except Replan as replan:
                causes = self.agree_on_causes(replan.cause)
            if recover:
                recover(causes)
            self.restart(causes)

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's `value`, by rank. Other ranks' values have been through JSON."""
        return [message.head["value"] for message in self.exchange_bytes(topic, value, b"")]

    def exchange_bytes(self, topic: str, value: Any, body: bytes) -> list[Message]:
        """Like `exchange`, with raw data beside the value."""
        # What a busy rank's socket can't hold waits until that rank listens, or TCP would take it for dead.
        large = self.size > 1 and len(json.dumps(value)) + len(body) > _UNANNOUNCED_BYTES
        messages = self.collect(self.post(topic, _LARGE, b"") if large else self.post(topic, value, body))
        if any(isinstance(message.head["value"], str) and message.head["value"] == _LARGE for message in messages):
            messages = self.collect(self.post(topic, value, body))
        return messages

    def exchange_with(self, peer: int, topic: str, value: Any = None, body: bytes = b"") -> list[Any]:
        """Both values, of this rank and one other, which must be listening already if the body is large."""
        pair = tuple(sorted((self._communicator.rank, self._ranks[peer])))
        messages = self._communicator.collect(self._communicator.post(pair, topic, value, body))
        return [message.head["value"] for message in messages]

    def skip(self, topic: str) -> None:
        """This rank leaves out that exchange in this call, so one that waits in it would wait in vain."""
        self._communicator.skipped.add((self._audience, topic))

    def post(self, topic: str, value: Any, body: bytes) -> Posted:
        """The first half of an exchange, which doesn't wait. The second may come in a later call."""
        return self._communicator.post(self._ranks, topic, value, body)

    def collect(self, posted: Posted) -> list[Message]:
        """Empty if a failure came in between."""
        with self.meanwhile(self.advance) if self._is_relaying() else contextlib.nullcontext():
            return self._communicator.collect(posted)

    @contextlib.contextmanager
    def meanwhile(self, advance: Callable[[], None]) -> Iterator[None]:
        """Keep calling `advance` while an exchange waits, since other ranks may be waiting for what it starts."""
        earlier = self._communicator.meanwhile

        def both() -> None:
            if earlier:
                earlier()
            advance()

        self._communicator.meanwhile = both
        try:
            yield
        finally:
            self._communicator.meanwhile = earlier

    def glance(self) -> None:
        """Raise if another rank has failed, has been gone for a while, or waits in another call."""
        self._communicator.glance()

    def wait(self, work: Work) -> None:
        """Finish a collective of a process group, or raise with the rank that is at fault."""
        if isinstance(work, Polled):
            work.is_awaited = True
        self._communicator.wait(Polled(self._advance_all, work) if self._is_relaying() else work)

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks why this one will not go on."""
        self._communicator.fail(error)

    def close(self) -> None:
        self._communicator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_relaying(self) -> bool:
        return any(all_reducer.is_busy for all_reducer in self._all_reducers.values())

    def _advance_all(self) -> None:
        self.advance()
        if self._communicator.meanwhile:
            self._communicator.meanwhile()

    def _routes(self, process_groups: Mapping[str, Sequence[int]], on_host: bool = False) -> dict[str, Route]:
        return {
            self._audience + name: Route(tuple(self._ranks[rank] for rank in ranks), on_host, self._audience)
            for name, ranks in process_groups.items()
        }
