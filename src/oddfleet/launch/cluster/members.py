"""The driver's view of a Ray cluster: an actor on every node, as nodes come and go, and what each has last said."""

import codecs
import contextlib
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from oddfleet.config.errors import Error
from oddfleet.launch.cluster.driver import Capacity
from oddfleet.launch.cluster.node import Answer, NodeActor, Order, Parcel
from oddfleet.launch.local import announce

_SURVEY_SECONDS = 1.0
_CLOSE_SECONDS = 10.0
_Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(eq=False)
class ClusterMember:
    host: str
    address: str
    cores: int
    reserved_gpus: int
    actor: Any
    order: Order = field(default_factory=Order)
    answer: Answer | None = None
    heard_at: float | None = None
    """None before the first answer, and once the actor is dead."""
    has_run: bool = False
    result: bytes = b""
    call: Any = None
    decoders: list[codecs.IncrementalDecoder] = field(default_factory=lambda: [_Decoder("replace") for _ in range(2)])

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.cores, self.answer.gpus if self.answer else ())

    def is_silent(self, seconds: float) -> bool:
        return self.heard_at is None or time.monotonic() > self.heard_at + seconds

    def hear(self, answer: Answer) -> None:
        if self.answer is None and len(answer.gpus) < self.reserved_gpus:
            announce(
                f"Of the {self.reserved_gpus} GPUs that Ray counts on {self.host}, its torch can use "
                f"{len(answer.gpus)}. `oddfleet doctor` there says why."
            )
        self.answer = answer
        self.heard_at = time.monotonic()
        self.result = answer.result or self.result
        for stream, decoder, news in zip((sys.stdout, sys.stderr), self.decoders, answer.output, strict=True):
            with contextlib.suppress(OSError):  # A closed pipe must not end the run.
                print(decoder.decode(news), end="", file=stream, flush=True)


class Members:
    def __init__(self, parcel: Parcel, backend: str | None, silence_seconds: float) -> None:
        self.by_node: dict[str, ClusterMember] = {}
        """Those that came first are first, and of those the driver's own node."""
        self.has_started = False
        self._parcel = ray.put(parcel)
        self._backend = backend
        self._silence_seconds = silence_seconds
        self._actor_class = ray.remote(NodeActor)
        self._unfit: set[str] = set()
        self._surveyed_at = -_SURVEY_SECONDS

    def poll(self) -> None:
        """Pass on each member's order, and take in the answers that have come. It doesn't wait."""
        if time.monotonic() > self._surveyed_at + _SURVEY_SECONDS:
            self._survey()
        for node, member in list(self.by_node.items()):
            if member.call is not None and ray.wait([member.call], timeout=0)[0]:
                try:
                    member.hear(ray.get(member.call))
                except RayError as error:
                    self._drop(node, error)
                    continue
                member.call = None
            if member.call is None:
                member.call = member.actor.follow.remote(member.order)

    def host_store(self, member: ClusterMember) -> int | None:
        """The port, or None if the node was lost."""
        try:
            return int(ray.get(member.actor.host_store.remote(member.address), timeout=self._silence_seconds))
        except RayError:
            return None

    def turn_away(self, member: ClusterMember) -> None:
        """Its node gets no actor again during this run."""
        self._unfit |= {node for node, each in self.by_node.items() if each is member}
        self.by_node = {node: each for node, each in self.by_node.items() if each is not member}
        ray.kill(member.actor)

    def close(self) -> None:
        present = [member for member in self.by_node.values() if not member.is_silent(self._silence_seconds)]
        last_calls = [(member, [member.call, member.actor.close.remote()]) for member in present]
        for member, calls in last_calls:
            with contextlib.suppress(RayError):
                for answer in ray.get([call for call in calls if call is not None], timeout=_CLOSE_SECONDS):
                    member.hear(answer)
        for member in self.by_node.values():
            ray.kill(member.actor)

    def _survey(self) -> None:
        own = ray.get_runtime_context().get_node_id()
        for node in sorted(ray.nodes(), key=lambda node: (node["NodeID"] != own, -node["Resources"].get("GPU", 0))):
            name = node["NodeID"]
            address = node["NodeManagerAddress"]
            cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            if node["Alive"] and (cores or gpus) and name not in self.by_node and name not in self._unfit:
                here = NodeAffinitySchedulingStrategy(name, soft=False)
                options = self._actor_class.options(
                    num_cpus=0 if gpus else cores, num_gpus=gpus, scheduling_strategy=here
                )
                actor = options.remote(self._parcel, max(cores, 1), gpus, self._backend)
                self.by_node[name] = ClusterMember(node["NodeManagerHostname"], address, cores, gpus, actor)
        self._surveyed_at = time.monotonic()

    def _drop(self, node: str, error: RayError) -> None:
        """If the node lives, the next survey gives it a new actor, unless it has shown that it can't have one."""
        member = self.by_node.pop(node)
        member.heard_at = None
        ray.kill(member.actor)
        if getattr(error, "actor_init_failed", False):
            self._unfit.add(node)
            cause = str(error).strip().splitlines()[-1]
            text = f"{member.host} can't start ranks: {cause}\nEvery node needs the same oddfleet and torch."
            if not self.has_started:
                raise Error(text) from error
            announce(text)
