"""The `experts` layout. A piece is one expert's part of a parameter, or a whole parameter of the dense rest.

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

from oddfleet.layouts.context import Context
from oddfleet.layouts.data.layout import DataLayout
from oddfleet.layouts.driver import Driver, Microbatch
from oddfleet.layouts.experts.checks import Checks, NotHere, gathered, lacking
from oddfleet.layouts.experts.layers import Part, find_layers
from oddfleet.layouts.experts.seating import Costs, Seating
from oddfleet.layouts.experts.service import Service
from oddfleet.layouts.protocol import LayoutView
from oddfleet.pieces.buffers import move_model
from oddfleet.pieces.guard import absent
from oddfleet.pieces.move import Places
from oddfleet.rows.loss import LossFunction, as_loss
from oddfleet.rows.modes import with_forwards
from oddfleet.spec.causes import Cause, NeedsExpertWeights, Phase
from oddfleet.spec.experts import Experts
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.tally import Tally

_WORTH_MEASURING_BYTES = 1_000_000  # Of all experts. Smaller ones start evenly spread, and the steps' timings follow.
_USUAL_BYTES_PER_SECOND = {"gloo": 1e8, "nccl": 1e10}


class ExpertsLayout(DataLayout):
    lockstep = True

    def __init__(self, options: Experts, context: Context) -> None:
        self._options, self._replica = options, context.replica
        layers = find_layers(context.objective.model)
        self._layers = layers if context.replica.size > 1 else []  # A rank that has all experts runs them as they are.
        self._checks = Checks(self._layers, context.holdings)
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._gathers = False
        """Whether the next prediction needs all experts' weights on every rank."""
        super().__init__(options, context)

    def prepare(self, driver: Driver) -> Rehearsal:
        with with_forwards(self._service.understudies()):
            return super().prepare(driver)

    def run(self, driver: Driver) -> Tally:
        self._service.begin()
        loss = functools.partial(self._then_serve, driver.phase, driver.objective.loss)
        driver.objective = dataclasses.replace(driver.objective, loss=loss)
        names = list(self._placement(range(len(self._layers)))) if self._gathers else []
        try:
            with gathered(self._holdings, names, self._replica.size) if names else contextlib.nullcontext():
                tally = super().run(driver)
        finally:
            self._gathers = False
        if driver.phase == "training":
            self._checks.after_passes([*driver.profile.buffer_rules, *tally.changed_buffers])
            effort = self._service.effort
            effort.seconds = self._service.stopwatch.read()
            tally.loads = dict(vars(effort))
            # Shares divide the dense work, so that is the time that they must follow.
            tally.busy_seconds = max(tally.busy_seconds - effort.seconds, 0.0)
        return tally

    def recover(self, causes: set[Cause]) -> None:
        super().recover(causes)
        self._gathers = NeedsExpertWeights() in causes

    def rebalance(self, tallies: Sequence[Tally]) -> dict[str, float]:
        if not self._layers:
            return {}
        size, before = self._replica.size, list(self._seating.owners)
        own = tallies if len(tallies) == size else tallies[self._group.rank - self._replica.rank :][:size]
        served = [tally.loads["choices_served"] for tally in own]
        dense_seconds = max(tally.busy_seconds + (tally.lead_seconds or 0) for tally in tallies)
        self._step_seconds.append(dense_seconds + max(tally.loads["seconds"] for tally in tallies))

        places = [tallies[place::size] for place in range(size)]
        self._seating.time(
            [{key: sum(tally.loads[key] for tally in place) for key in ("seconds", "work")} for place in places],
            [_seconds_per_row(place) for place in places],
        )
        loads = [tally.loads["loads"] for tally in tallies]
        if self._context.may_move and (moved := self._seating.revise(loads, len(tallies) // size)):
            with self._group.span("moving experts"):
                self._holdings.place(self._placement(moved))
        old, new = (list(itertools.chain(*owners)) for owners in (before, self._seating.owners))
        return {
            "experts_held": new.count(self._replica.rank),
            "experts_borrowed": own[self._replica.rank].loads["experts_borrowed"],
            "experts_moved": sum(a != b for a, b in zip(old, new, strict=True)),
            "choices_served": served[self._replica.rank] / (sum(served) or 1),
        }

    def view(self) -> LayoutView:
        if not self._layers:
            return LayoutView()
        counts = [sum(owners.count(rank) for owners in self._seating.owners) for rank in range(self._replica.size)]
        layers = f"{len(self._layers)} layer{'s' * (len(self._layers) > 1)}"
        return LayoutView(
            f"Experts by rank, of {sum(counts)} in {layers}: {', '.join(map(str, counts))}",
            seconds=statistics.median(self._step_seconds) if self._step_seconds else None,
        )

    def state_dict(self) -> dict[str, Any]:
        return self._seating.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seating.load_state_dict(state)
        self._holdings.place(self._placement(range(len(self._layers))))

    def _place(self) -> None:
        holdings, parts = self._holdings, [part for layer in self._layers for part in layer.parts]
        optimized = {name for groups in holdings.groups() for names in groups for name in names}
        if layers := [layer for layer in self._layers if any(part.name in optimized for part in layer.parts)]:
            holdings.require_cut("elements" if any(layer.fused for layer in layers) else "tensors", "experts")
        stored = holdings.stored_bytes()

        def state_bytes(part: Part) -> int:
            return stored[part.name] * part.size // (part.parameter.numel() or 1)

        costs = [
            Costs(
                layer.work,
                [sum(part.size_bytes for part in expert.values()) for expert in layer.experts],
                [sum(map(state_bytes, expert.values())) for expert in layer.experts],
            )
            for layer in self._layers
        ]
        dense = holdings.parameters.keys() - {part.name for part in parts}
        dense_bytes = sum(stored[name] for name in dense)
        budgets = [int(min(place)) for place in self._context.by_place(self._context.budgets)]
        speeds, rate = self._measure(sum(part.size_bytes for part in parts))
        self._seating = Seating(self._options, costs, speeds, budgets, dense_bytes, rate, self._context.shares is None)
        self._service = Service(self._replica, self._layers, self._seating, holdings, self._options.chunks)
        holdings.place(holdings.everywhere() | self._placement(range(len(self._layers))))
        move_model(self._model, self._group.device)

    def _measure(self, expert_bytes: int) -> tuple[list[float], float]:
        """The speed at each place of a replica, and the rate of its links. Fixed shares promise the same bits in
        every run, so with them nothing is measured."""
        context, size, rate = self._context, self._replica.size, _USUAL_BYTES_PER_SECOND[self._group.backend]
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
            for expert, owner in zip(self._layers[index].experts, self._seating.owners[index], strict=True):
                for part in expert.values():
                    placement.setdefault(part.name, {})[part.box] = (owner,)
        return dict(placement)

    @contextlib.contextmanager
    def _during(self, phase: Phase, microbatch: Microbatch) -> Iterator[None]:
        with (
            with_forwards(self._service.forwards(phase == "training", microbatch.stand_in)),
            absent({} if self._gathers else lacking(self._holdings), NotHere(phase)),
        ):
            yield

    def _then_serve(self, phase: Phase, loss: LossFunction, model: Any, rows: Any) -> Any:
        """The user's function, and then this rank's service to those whose forward passes take longer."""
        answer = loss(model, rows)
        ends = self._service.finish(phase == "training")
        if ends and phase != "prediction" and isinstance(mean := as_loss(answer).mean, Tensor):
            return as_loss(answer)._replace(mean=mean + sum(end.sum() for end in ends))
        return answer


def _seconds_per_row(tallies: Sequence[Tally]) -> float:
    rows = sum(tally.rows for tally in tallies)
    return sum(tally.busy_seconds for tally in tallies if tally.rows) / rows if rows else 0.0
