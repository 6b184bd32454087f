"""The `experts` layout. A shard is one expert's part of a parameter, or a whole parameter of the dense rest.

Passes run as in the `data` layout, with each layer of experts replaced by the service of all ranks. Every rank
back-propagates its sum of losses, so an expert's gradient is whole where it is made, and needs no sync.
"""

import contextlib
import dataclasses
import functools
import itertools
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from oddfleet.config.errors import Cause, NeedsExpertWeights, Phase
from oddfleet.config.options import Experts
from oddfleet.config.profile import DryRun
from oddfleet.data.loss import LossFunction, as_loss
from oddfleet.data.modes import with_forwards
from oddfleet.data.stats import StepStats
from oddfleet.layouts.base import LayoutView
from oddfleet.layouts.data.layout import DataLayout
from oddfleet.layouts.driver import Context, Driver, Microbatch
from oddfleet.layouts.experts.layers import Checks, ExpertSlice, NotHere, find_layers, gathered
from oddfleet.layouts.experts.placement import ExpertCosts, ExpertPlacement
from oddfleet.layouts.experts.service import Service
from oddfleet.state.buffers import move_model
from oddfleet.state.guard import absent
from oddfleet.state.shard import Places

_WORTH_MEASURING_BYTES = 1_000_000  # Of all experts. Smaller ones start evenly spread, and the steps' timings follow.
_USUAL_BYTES_PER_SECOND = {"gloo": 1e8, "nccl": 1e10}


class ExpertsLayout(DataLayout):
    splits_calls = False
    lockstep = True

    def __init__(self, options: Experts, context: Context) -> None:
        self._options = options
        self._replica = context.replica
        layers = find_layers(context.objective.model)
        self._layers = layers if context.replica.size > 1 else []  # A rank that has all experts runs them as they are.
        self._checks = Checks(self._layers, context.sharded_state)
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._gathers = False
        """Whether the next prediction needs all experts' weights on every rank."""
        super().__init__(options, context)

    def prepare(self, driver: Driver) -> DryRun:
        with with_forwards(self._service.understudies()):
            return super().prepare(driver)

    def run(self, driver: Driver) -> StepStats:
        self._service.begin()
        loss = functools.partial(self._then_serve, driver.phase, driver.objective.loss)
        driver.objective = dataclasses.replace(driver.objective, loss=loss)
        names = list(self._placement(range(len(self._layers)))) if self._gathers else []
        try:
            with gathered(self._sharded_state, names, self._replica.size) if names else contextlib.nullcontext():
                stats = super().run(driver)
        finally:
            self._gathers = False
        if driver.phase == "training":
            self._checks.after_passes([*driver.terms.splitting.buffer_rules, *stats.changed_buffers])
            driver.read(stats)
            effort = self._service.effort
            effort.seconds = self._service.stopwatch.read()
            stats.loads = dict(vars(effort))
            # Shares divide the dense work, so that is the time that they must follow.
            stats.busy_seconds = max(stats.busy_seconds - effort.seconds, 0.0)
        return stats

    def recover(self, causes: set[Cause]) -> None:
        super().recover(causes)
        self._gathers = NeedsExpertWeights() in causes

    def rebalance(self, rank_stats: Sequence[StepStats]) -> dict[str, float]:
        if not self._layers:
            return {}
        size = self._replica.size
        before = list(self._expert_placement.owners)
        own = rank_stats if len(rank_stats) == size else rank_stats[self._group.rank - self._replica.rank :][:size]
        served = [stats.loads["choices_served"] for stats in own]
        dense_seconds = max(stats.busy_seconds + (stats.lead_seconds or 0) for stats in rank_stats)
        self._step_seconds.append(dense_seconds + max(stats.loads["seconds"] for stats in rank_stats))

        places = [rank_stats[place::size] for place in range(size)]
        self._expert_placement.time(
            [{key: sum(stats.loads[key] for stats in place) for key in ("seconds", "work")} for place in places],
            [_seconds_per_sample(place) for place in places],
        )
        loads = [stats.loads["loads"] for stats in rank_stats]
        if self._context.may_move and (moved := self._expert_placement.revise(loads, len(rank_stats) // size)):
            with self._group.span("moving experts"):
                self._sharded_state.place(self._placement(moved))
        old, new = (list(itertools.chain(*owners)) for owners in (before, self._expert_placement.owners))
        return {
            "experts_held": new.count(self._replica.rank),
            "experts_borrowed": own[self._replica.rank].loads["experts_borrowed"],
            "experts_moved": sum(a != b for a, b in zip(old, new, strict=True)),
            "choices_served": served[self._replica.rank] / (sum(served) or 1),
        }

    def view(self) -> LayoutView:
        if not self._layers:
            return LayoutView()
        counts = [
            sum(owners.count(rank) for owners in self._expert_placement.owners) for rank in range(self._replica.size)
        ]
        layers = f"{len(self._layers)} layer{'s' * (len(self._layers) > 1)}"
        return LayoutView(
            f"Experts by rank, of {sum(counts)} in {layers}: {', '.join(map(str, counts))}",
            seconds=statistics.median(self._step_seconds) if self._step_seconds else None,
        )

    def state_dict(self) -> dict[str, Any]:
        return self._expert_placement.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._expert_placement.load_state_dict(state)
        self._sharded_state.place(self._placement(range(len(self._layers))))

    def _place(self) -> None:
        sharded_state = self._sharded_state
        parts = [part for layer in self._layers for part in layer.parts]
        optimized = {name for groups in sharded_state.groups() for names in groups for name in names}
        if layers := [layer for layer in self._layers if any(part.name in optimized for part in layer.parts)]:
            sharded_state.require_cut("elements" if any(layer.fused for layer in layers) else "tensors", "experts")
        stored = sharded_state.stored_bytes()

        def state_bytes(part: ExpertSlice) -> int:
            return stored[part.name] * part.size // (part.parameter.numel() or 1)

        costs = [
            ExpertCosts(
                layer.work,
                [sum(part.size_bytes for part in expert.values()) for expert in layer.experts],
                [sum(map(state_bytes, expert.values())) for expert in layer.experts],
            )
            for layer in self._layers
        ]
        dense = sharded_state.parameters.keys() - {part.name for part in parts}
        dense_bytes = sum(stored[name] for name in dense)
        budgets = [int(min(place)) for place in self._context.by_place(self._context.budgets)]
        speeds, rate = self._measure(sum(part.size_bytes for part in parts))
        self._expert_placement = ExpertPlacement(
            self._options, costs, speeds, budgets, dense_bytes, rate, self._context.shares is None
        )
        self._service = Service(
            self._replica, self._layers, self._expert_placement, sharded_state, self._options.chunks
        )
        sharded_state.place(sharded_state.everywhere() | self._placement(range(len(self._layers))))
        move_model(self._model, self._group.device)

    def _measure(self, expert_bytes: int) -> tuple[list[float], float]:
        """The speed at each place of a replica, and the rate of its links. Fixed shares promise the same bits in
        every run, so with them nothing is measured."""
        context = self._context
        size = self._replica.size
        rate = _USUAL_BYTES_PER_SECOND[self._group.backend]
        if context.shares:
            return [sum(place) for place in context.by_place(context.shares)], rate
        if size == 1 or expert_bytes < _WORTH_MEASURING_BYTES:
            return [1.0] * size, rate
        links = [context.probe.link(rank - 1, rank) for rank in range(self._group.size) if rank % size]
        speeds = [sum(place) for place in context.by_place(context.probe.speeds())]
        return speeds, min(link.bytes_per_second for link in links)

    def _placement(self, indices: Iterable[int]) -> dict[str, Places]:
        placement: dict[str, dict[Any, tuple[int, ...]]] = {}
        for index in indices:
            for expert, owner in zip(self._layers[index].experts, self._expert_placement.owners[index], strict=True):
                for part in expert.values():
                    placement.setdefault(part.name, {})[part.box] = (owner,)
        return dict(placement)

    @contextlib.contextmanager
    def _during(self, phase: Phase, microbatch: Microbatch) -> Iterator[None]:
        with (
            with_forwards(self._service.forwards(phase == "training", microbatch.is_dummy)),
            absent({} if self._gathers else self._sharded_state.lacking, NotHere(phase)),
        ):
            yield

    def _then_serve(self, phase: Phase, loss: LossFunction, model: Any, samples: Any) -> Any:
        """The user's function, and then this rank's service to those whose forward passes take longer."""
        answer = loss(model, samples)
        ends = self._service.finish(phase == "training")
        if ends and phase != "prediction" and isinstance(mean := as_loss(answer).mean, Tensor):
            return as_loss(answer)._replace(mean=mean + sum(end.sum() for end in ends))
        return answer


def _seconds_per_sample(rank_stats: Sequence[StepStats]) -> float:
    samples = sum(stats.samples for stats in rank_stats)
    return sum(stats.busy_seconds for stats in rank_stats if stats.samples) / samples if samples else 0.0
