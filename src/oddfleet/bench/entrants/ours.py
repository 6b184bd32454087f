"""oddfleet's trainer as an entrant. It accounts for its own steps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oddfleet.bench.contenders import Ours, splits_model
from oddfleet.bench.entrants.arena import Arena, Cost
from oddfleet.bench.figures import PHASES
from oddfleet.bench.workload import Batch, loss
from oddfleet.engine.trainer import Trainer

_PHASE_OF_SPAN = {"forward": "forward", "F": "forward", "optimizer": "optimizer"} | dict.fromkeys(
    ("backward", "B", "W"), "backward"
)


class OurEntrant:
    def __init__(self, arena: Arena, contender: Ours) -> None:
        self._arena, setup = arena, arena.workload.setup
        model = arena.build(split=splits_model(contender))
        self.trainer = arena.cleanup.enter_context(
            Trainer(
                model,
                arena.workload.optimizer(model.parameters()),
                loss,
                layout=contender.layout,
                sync=contender.sync,
                shares=setup.shares,
                precision=None if setup.precision == "none" else setup.precision,
                memory=arena.budgets,
                timeout=2 * setup.timeout_seconds,  # The benchmark's own comes first.
            )
        )
        self.trainer._group.timeline.observers.append(self._span_ended)

    def step(self, batch: Batch) -> Cost:
        result = self.trainer.step(batch)
        phases = {phase: result.diagnostics.get(f"{phase}_seconds", 0.0) for phase in PHASES}
        return Cost(phases, result.bytes_sent, result.skipped)

    def trace(self, batches: Sequence[Batch], file: Path) -> None:
        self.trainer.trace(file, steps=len(batches) - 1, warmup=1, operators=True)
        for batch in batches:
            self.trainer.step(batch)

    def _span_ended(self, name: str, _: Mapping[str, Any]) -> None:
        if name in _PHASE_OF_SPAN:
            self._arena.ended(_PHASE_OF_SPAN[name])
