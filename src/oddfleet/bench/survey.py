"""What is known before any contender runs: the model's size and work, and each rank's device and memory."""

import contextlib
from dataclasses import dataclass

from oddfleet.bench.crew import Crew, Lost
from oddfleet.bench.fit import Room
from oddfleet.bench.flops import Flops
from oddfleet.bench.workload import Workload
from oddfleet.comm.group import Group
from oddfleet.launch.fork_server import ForkServer
from oddfleet.probe.memory import free_host_bytes
from oddfleet.spec.budget import read_memory
from oddfleet.spec.errors import Error


@dataclass(frozen=True)
class Survey:
    parameters: int
    state_bytes: int
    """Weights, gradients and the optimizer's state."""
    flops: Flops | None
    backend: str
    devices: tuple[str, ...]
    rooms: tuple[Room, ...]
    budgets: tuple[int, ...] | None
    """The user's."""
    meta: bool
    """Whether contenders that split the model build it on the meta device."""

    @property
    def gpus(self) -> list[bool]:
        return [device != "cpu" for device in self.devices]


def take_survey(group: Group, fork_server: ForkServer, workload: Workload) -> Survey:
    setup = workload.setup
    budgets = read_memory(setup.memory, group.size)
    crew = Crew(group, fork_server, setup)
    try:
        crew.begin()
        found = crew.order("survey")
    except Lost as lost:
        raise Error(f"Cannot set up {setup.model}: {lost.failure.message}") from None
    hosts = group.exchange("the hosts' memory", free_host_bytes(group))
    rooms = []
    for rank, (each, host) in enumerate(zip(found, hosts, strict=True)):
        room = min(each["free_bytes"], budgets[rank]) if budgets else each["free_bytes"]
        rooms.append(Room(room, room if each["device"] == "cpu" else host))
    parameters = found[0]["parameters"]
    state_bytes = parameters * workload.bytes_per_parameter

    flops = None
    with contextlib.suppress(Lost):  # Then the figures go without it.
        flops = Flops(*crew.order("count_flops", may_run=state_bytes <= sum(map(max, rooms)))[0])
    crew.dismiss()

    meta = setup.meta or state_bytes > min(map(min, rooms))
    devices = tuple(each["device"] for each in found)
    return Survey(parameters, state_bytes, flops, found[0]["backend"], devices, tuple(rooms), budgets, meta)
