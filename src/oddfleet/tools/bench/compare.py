"""One benchmark from start to end, as each rank runs it. The ranks only give orders: workers do the training."""

import contextlib
import os
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from oddfleet.comm.collectives import require_same
from oddfleet.comm.connect import connect
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.settings import read_memory
from oddfleet.config.shares import check_shares
from oddfleet.config.units import format_bytes
from oddfleet.launch.failure import Failure
from oddfleet.launch.fork_server import ForkServer
from oddfleet.recipes.tasks.load import default_experts, find_preset
from oddfleet.state.memory import free_host_bytes
from oddfleet.tools.bench.figures import (
    ALONE,
    LIMIT,
    TERA,
    Comparison,
    Figures,
    RankRecord,
    StepWork,
    limit_seconds,
    summarize,
)
from oddfleet.tools.bench.options import Alone, Contender, Ours, Setup, option, recomputes, splits_model
from oddfleet.tools.bench.worker_pool import Lost, WorkerPool
from oddfleet.tools.bench.workload import Flops, Workload, make_workload

# What plainly cannot fit, and which contenders may be in memory at the same time.

_ROOM = 2  # A newcomer must find this many times the most that any other has taken, or it might plan for less.
_WHAT = "weights, gradients and optimizer state"


class HostRoom(NamedTuple):
    """The bytes that a rank has for one contender. On a CPU the two are the same."""

    device: int
    host: int


def shortfall(contender: Contender, state_bytes: int, rooms: Sequence[HostRoom]) -> str | None:
    """Why the model's state alone, without any activations, doesn't fit."""
    budgets = [room.host if option(contender, "offload", False) else room.device for room in rooms]
    copies = _copies(contender, len(rooms))
    if isinstance(contender, Ours) and splits_model(contender):  # It can give each rank what it has room for.
        needed = state_bytes * copies
        if needed > sum(budgets):
            return f"It needs {format_bytes(needed)} for {_WHAT}, and all ranks have {format_bytes(sum(budgets))}."
        return None
    needed = state_bytes * copies // len(rooms)
    budget = max(budgets) if isinstance(contender, Alone) else min(budgets)
    if needed > budget:
        has = f"rank {budgets.index(budget)} has {format_bytes(budget)}"
        return f"It needs {format_bytes(needed)} a rank for {_WHAT}, and {has}."
    return None


def has_room(held: Sequence[Sequence[int]], largest: Sequence[int], rooms: Sequence[HostRoom]) -> bool:
    """Whether a contender may join those that each hold these bytes, by rank. None has taken more than `largest`."""
    return all(
        sum(each[rank] for each in held) + _ROOM * largest[rank] <= room.device for rank, room in enumerate(rooms)
    )


def _copies(contender: Contender, ranks: int) -> int:
    if not splits_model(contender):
        return ranks
    replicas = option(contender, "replicas", 1)
    return replicas if isinstance(replicas, int) else 1


@dataclass(frozen=True)
class BenchSurvey:
    """What is known before any contender runs: the model's size and work, and each rank's device and memory."""

    parameters: int
    state_bytes: int
    """Weights, gradients and the optimizer's state."""
    flops: Flops | None
    backend: str
    devices: tuple[str, ...]
    rooms: tuple[HostRoom, ...]
    budgets: tuple[int, ...] | None
    """The user's."""
    meta: bool
    """Whether contenders that split the model build it on the meta device."""

    @property
    def gpus(self) -> list[bool]:
        return [device != "cpu" for device in self.devices]


def take_survey(group: Group, fork_server: ForkServer, workload: Workload) -> BenchSurvey:
    setup = workload.setup
    budgets = read_memory(setup.memory, group.size)
    pool = WorkerPool(group, fork_server, setup)
    try:
        pool.begin()
        found = pool.order("survey")
    except Lost as lost:
        raise Error(f"Cannot set up {setup.model}: {lost.failure.message}") from None
    hosts = group.exchange("the hosts' memory", free_host_bytes(group))
    rooms = []
    for rank, (each, host) in enumerate(zip(found, hosts, strict=True)):
        room = min(each["free_bytes"], budgets[rank]) if budgets else each["free_bytes"]
        rooms.append(HostRoom(room, room if each["device"] == "cpu" else host))
    parameters = found[0]["parameters"]
    state_bytes = parameters * workload.bytes_per_parameter

    flops = None
    with contextlib.suppress(Lost):  # Then the figures go without it.
        flops = Flops(*pool.order("count_flops", may_run=state_bytes <= sum(map(max, rooms)))[0])
    pool.dismiss()

    meta = setup.meta or state_bytes > min(map(min, rooms))
    devices = tuple(each["device"] for each in found)
    return BenchSurvey(parameters, state_bytes, flops, found[0]["backend"], devices, tuple(rooms), budgets, meta)


# Times contenders side by side. They take turns, so that a noisy machine slows them alike.
#
# Those that take turns are a heat, and are all in memory at once, each in processes of its own. A contender joins a
# heat only if ample memory is left, and one that runs out beside others tries again by itself.

_ALONE_WARMUP = 2  # It has nothing to measure or plan.
_CUDA_CONTEXT_BYTES = 800_000_000
_REASON_CHARACTERS = 400


@dataclass
class _Runner:
    pool: WorkerPool
    records: dict[int, RankRecord]


@dataclass
class BenchRounds:
    """Every rank makes one alike, and calls `run`."""

    group: Group
    fork_server: ForkServer
    workload: Workload
    survey: BenchSurvey
    contenders: Mapping[str, Contender]
    traces: Path | None
    announce: Callable[[str], None]
    on_failure: Callable[[str, Failure], None]

    def __post_init__(self) -> None:
        self.figures: dict[str, Figures] = {}
        self.limit: float | None = None
        self._waiting: deque[str] = deque()
        self._by_itself: set[str] = set()
        self._heat: dict[str, _Runner] = {}
        self._largest = [self.survey.state_bytes] * self.group.size

    def run(self) -> None:
        for name, contender in self.contenders.items():
            if reason := shortfall(contender, self.survey.state_bytes, self.survey.rooms):
                self.figures[name] = Figures("does not fit", reason)
            else:
                self._waiting.append(name)
        setup = self.workload.setup
        number = 0
        while self._waiting:
            while self._waiting and self._may_join(self._waiting[0]):
                self._attempt(self._waiting.popleft(), self._warm_up)
            number += bool(self._heat)
            for turn in range(setup.rounds if self._heat else 0):
                self.announce(f"Round {turn + 1} of {setup.rounds}")
                for name in list(self._heat):
                    self._attempt(name, self._take_turn, setup.warmup + turn * setup.steps)
            for name in list(self._heat):
                self._attempt(name, self._finish, number)

    def _may_join(self, name: str) -> bool:
        if not self._heat:
            return True
        held = [self._held(runner) for runner in self._heat.values()]
        return not self._by_itself & {name, *self._heat} and has_room(held, self._largest, self.survey.rooms)

    def _attempt(self, name: str, act: Callable[..., None], *arguments: int) -> None:
        try:
            act(name, *arguments)
        except Lost as lost:
            self._heat.pop(name, None)
            for_memory = "memory" in lost.failure.message.lower()
            if for_memory and self._heat and not self.survey.budgets:
                self._by_itself.add(name)
                self._waiting.append(name)
            else:
                self.on_failure(name, lost.failure)
                self.figures[name] = Figures("does not fit" if for_memory else "failed", self._reason(lost.failure))

    def _warm_up(self, name: str) -> None:
        self.announce(f"Warming up {name}")
        survey = self.survey
        setup = self.workload.setup
        rank = self.group.rank
        apart = isinstance(self.contenders[name], Alone)
        host_budget = survey.budgets[rank] if survey.budgets and not survey.gpus[rank] else None
        pool = WorkerPool(self.group, self.fork_server, setup, host_budget, apart=apart)
        if apart and survey.state_bytes > survey.rooms[rank].device:
            pool.give_up("The model's state doesn't fit its memory.")
        pool.begin()
        entered = pool.order("enter", contender=name, backend=survey.backend, meta=survey.meta, budgets=survey.budgets)
        count = min(setup.warmup, _ALONE_WARMUP) if apart else setup.warmup
        first, *_ = [pool.order("warm_up", index=index, watched=index == count - 1) for index in range(count)]
        records = {
            rank: RankRecord(entered[rank]["build"], entered[rank]["wrap"], first[rank], report["memory"])
            for rank, report in enumerate(pool.order("report"))
            if report
        }
        self._heat[name] = _Runner(pool, records)
        self._largest = list(map(max, self._largest, self._held(self._heat[name])))

    def _take_turn(self, name: str, first: int) -> None:
        runner = self._heat[name]
        for rank, turn in enumerate(runner.pool.order("take_turn", self.workload.setup.steps, first=first)):
            if turn:
                runner.records[rank].turns.append(turn)

    def _finish(self, name: str, heat: int) -> None:
        contender = self.contenders[name]
        pool = self._heat[name].pool
        flops = self.survey.flops
        reports = {rank: report for rank, report in enumerate(pool.order("report")) if report}
        records = {rank: replace(self._heat[name].records[rank], memory=reports[rank]["memory"]) for rank in reports}
        notes = list(dict.fromkeys(note for report in reports.values() for note in report["notes"]))
        notes += map(self._reason, pool.failures)
        work = StepWork(
            self.workload.rows,
            self.workload.length,
            flops and flops.step + flops.recomputed * recomputes(contender),
        )
        apart = isinstance(contender, Alone)
        figures = summarize(records, work, self.survey.gpus, ours=isinstance(contender, Ours), apart=apart)
        if apart and len(records) == self.group.size:
            self.limit = limit_seconds(list(records.values()))
        trace = None
        if self.traces:
            self.announce(f"Tracing {name}")
            trace = str(self.traces / (re.sub(r"[^\w.-]+", "-", name) + ".pt.trace.json"))
            try:
                pool.order("trace", steps=3, file=trace if not apart or self.group.rank == min(records) else None)
            except Lost as lost:
                trace = None
                notes.append(f"It could not be traced: {self._reason(lost.failure)}")
        pool.dismiss()
        del self._heat[name]
        self.figures[name] = replace(figures, notes=(*figures.notes, *notes), heat=heat, trace=trace)

    def _held(self, runner: _Runner) -> list[int]:
        """By rank, on its device."""
        held = [0] * self.group.size
        for rank, record in runner.records.items():
            start = record.memory["start"]
            peak = record.memory["peak"]
            on_gpu = (peak["reserved"] or 0) + _CUDA_CONTEXT_BYTES
            held[rank] = on_gpu if self.survey.gpus[rank] else (peak["host"] or 0) - (start["host"] or 0)
        return held

    def _reason(self, failure: Failure) -> str:
        text = " ".join(failure.message.split())
        text = text if len(text) <= _REASON_CHARACTERS else f"{text[:_REASON_CHARACTERS]}…"
        return text if self.group.size == 1 or failure.rank is None else f"Rank {failure.rank}: {text}"


_TIMEOUT_SECONDS = 600  # The ranks meet several times a second, so this is for their start.


def compare(
    fork_server: ForkServer,
    setup: Setup,
    contenders: Mapping[str, Contender],
    traces: Path | None,
    announce: Callable[[str], None],
    on_failure: Callable[[str, Failure], None],
) -> Comparison:
    """`announce` is told what comes next, and `on_failure` why a contender is out."""
    with _without_gpu():
        group = connect(_TIMEOUT_SECONDS)
    with group, group.call("bench"):
        facts = {name: str(value) for name, value in asdict(setup).items() if name != "model"}  # Paths may differ.
        facts |= {"the list of contenders": " ".join(contenders), "--profile": "given" if traces else "not given"}
        require_same(group, "their flags", facts, "Give every rank the same command.")
        if setup.shares:
            check_shares(setup.shares, group.size)
        model = find_preset(setup.model) or setup.model
        setup = replace(setup, model=model, experts=setup.experts or default_experts(model, group.size))
        workload = make_workload(setup)
        if traces and group.rank == 0:
            _make_folder(traces)
        survey = take_survey(group, fork_server, workload)
        # First, since what it takes shows how much room the others may need.
        bench_rounds = BenchRounds(
            group, fork_server, workload, survey, {ALONE: Alone(), **contenders}, traces, announce, on_failure
        )
        bench_rounds.run()
        group.exchange("the end")
    figures = {name: bench_rounds.figures[name] for name in [*(name for name in contenders if name != ALONE), ALONE]}
    seconds = {name: each.seconds for name, each in figures.items()} | {LIMIT: bench_rounds.limit}
    return Comparison(
        model=setup.model,
        parameters=survey.parameters,
        rows=workload.rows,
        length=workload.length,
        backend=survey.backend,
        devices=survey.devices,
        seconds={name: value for name, value in seconds.items() if value},
        tflop_per_step=survey.flops.step / TERA if survey.flops else None,
        budgets=tuple(room.device for room in survey.rooms),
        setup=setup,
        contenders=figures,
    )


@contextlib.contextmanager
def _without_gpu() -> Iterator[None]:
    """Or the rank's own CUDA context would take memory from the contenders."""
    forced = {"ODDFLEET_DEVICE": "cpu", "ODDFLEET_BACKEND": "gloo"}
    before = {name: os.environ.get(name, "") for name in forced}
    os.environ.update(forced)
    try:
        yield
    finally:
        os.environ.update(before)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Error(f"Cannot write traces to {folder}: {error.strerror}. Give --profile another folder.") from None
