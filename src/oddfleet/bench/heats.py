"""Times contenders side by side. They take turns, so that a noisy machine slows them alike.

Those that take turns are a heat, and are all in memory at once, each in processes of its own. A contender joins a heat
only if ample memory is left, and one that runs out beside others tries again by itself.
"""

import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from oddfleet.bench.contenders import Alone, Contender, Ours, recomputes
from oddfleet.bench.crew import Crew, Lost
from oddfleet.bench.figures import Figures, Record, Work, limit_seconds, summarize
from oddfleet.bench.fit import has_room, shortfall
from oddfleet.bench.survey import Survey
from oddfleet.bench.workload import Workload
from oddfleet.comm.group import Group
from oddfleet.launch.failure import Failure
from oddfleet.launch.fork_server import ForkServer

_ALONE_WARMUP = 2  # It has nothing to measure or plan.
_CUDA_CONTEXT_BYTES = 800_000_000
_REASON_CHARACTERS = 400


@dataclass
class _Runner:
    crew: Crew
    records: dict[int, Record]


@dataclass
class Heats:
    """Every rank makes one alike, and calls `run`."""

    group: Group
    fork_server: ForkServer
    workload: Workload
    survey: Survey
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
        setup, number = self.workload.setup, 0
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
        survey, setup, rank = self.survey, self.workload.setup, self.group.rank
        apart = isinstance(self.contenders[name], Alone)
        host_budget = survey.budgets[rank] if survey.budgets and not survey.gpus[rank] else None
        crew = Crew(self.group, self.fork_server, setup, host_budget, apart=apart)
        if apart and survey.state_bytes > survey.rooms[rank].device:
            crew.give_up("The model's state doesn't fit its memory.")
        crew.begin()
        entered = crew.order("enter", contender=name, backend=survey.backend, meta=survey.meta, budgets=survey.budgets)
        count = min(setup.warmup, _ALONE_WARMUP) if apart else setup.warmup
        first, *_ = [crew.order("warm_up", index=index, watched=index == count - 1) for index in range(count)]
        records = {
            rank: Record(entered[rank]["build"], entered[rank]["wrap"], first[rank], report["memory"])
            for rank, report in enumerate(crew.order("report"))
            if report
        }
        self._heat[name] = _Runner(crew, records)
        self._largest = list(map(max, self._largest, self._held(self._heat[name])))

    def _take_turn(self, name: str, first: int) -> None:
        runner = self._heat[name]
        for rank, turn in enumerate(runner.crew.order("take_turn", self.workload.setup.steps, first=first)):
            if turn:
                runner.records[rank].turns.append(turn)

    def _finish(self, name: str, heat: int) -> None:
        contender, crew, flops = self.contenders[name], self._heat[name].crew, self.survey.flops
        reports = {rank: report for rank, report in enumerate(crew.order("report")) if report}
        records = {rank: replace(self._heat[name].records[rank], memory=reports[rank]["memory"]) for rank in reports}
        notes = list(dict.fromkeys(note for report in reports.values() for note in report["notes"]))
        notes += map(self._reason, crew.failures)
        work = Work(
            self.workload.setup.rows,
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
                crew.order("trace", steps=3, file=trace if not apart or self.group.rank == min(records) else None)
            except Lost as lost:
                trace = None
                notes.append(f"It could not be traced: {self._reason(lost.failure)}")
        crew.dismiss()
        del self._heat[name]
        self.figures[name] = replace(figures, notes=(*figures.notes, *notes), heat=heat, trace=trace)

    def _held(self, runner: _Runner) -> list[int]:
        """By rank, on its device."""
        held = [0] * self.group.size
        for rank, record in runner.records.items():
            start, peak = record.memory["start"], record.memory["peak"]
            on_gpu = (peak["reserved"] or 0) + _CUDA_CONTEXT_BYTES
            held[rank] = on_gpu if self.survey.gpus[rank] else (peak["host"] or 0) - (start["host"] or 0)
        return held

    def _reason(self, failure: Failure) -> str:
        text = " ".join(failure.message.split())
        text = text if len(text) <= _REASON_CHARACTERS else f"{text[:_REASON_CHARACTERS]}…"
        return text if self.group.size == 1 or failure.rank is None else f"Rank {failure.rank}: {text}"
