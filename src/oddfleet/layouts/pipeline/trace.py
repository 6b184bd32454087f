"""The dry run for stages without a graph: the loss on a few samples, with stand-in weights, on one rank alone.

It numbers the levels, and shows what each reads, saves and computes. It also finds where a cut would be inexact,
because a unit hands something on by another way than its result: a shared cache, an attribute, a router's logits.
"""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.accelerator import is_out_of_memory
from oddfleet.comm.transfer import Message
from oddfleet.config.errors import Error, Replan
from oddfleet.config.options import Activations
from oddfleet.data.batch import Batch
from oddfleet.data.coupling import gathering, shared_by
from oddfleet.data.loss import Objective, Outcome, propagate, tolerance_of
from oddfleet.data.modes import local_forward, private_generators, seed_generators, with_forwards
from oddfleet.data.splitting import Attributes
from oddfleet.layouts.activations import for_blocks, repeated_blocks
from oddfleet.layouts.pipeline.cost import Clocks, LevelCosts, storage_costs
from oddfleet.layouts.pipeline.dataflow import INSIDE, Dataflow, Origins, Read, refusal, reseeded, units_of
from oddfleet.layouts.pipeline.stage_pass import Missing, Model, StagePass, objective_read_by, outline_of
from oddfleet.state.buffers import Snapshot, buffer_slots, move_buffers
from oddfleet.state.stand_ins import stand_ins
from oddfleet.timer import both_clocks
from oddfleet.torch_compat import BatchNorm


@dataclasses.dataclass
class Couplings:
    """What a call of the loss has asked of the whole batch."""

    all_rows: list[None] = dataclasses.field(default_factory=list)
    statistics: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        def gather(x: Tensor) -> Tensor:
            self.all_rows.append(None)
            return x

        with gathering(gather), shared_by(self.statistics.append):
            yield


@contextlib.contextmanager
def ready(objective: Objective, units: Mapping[str, nn.Module], activations: Activations) -> Iterator[None]:
    """The model as stages run it. This must last through backward, where a checkpoint may call a unit again."""
    model = objective.model
    norms: dict[nn.Module, Any] = {m: local_forward(m) for m in model.modules() if isinstance(m, nn.SyncBatchNorm)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(with_forwards(norms))
        if repeated_blocks(model):
            stack.enter_context(for_blocks(activations, model)())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        forwards = {unit: functools.partial(reseeded, objective.device, unit.forward) for unit in units.values()}
        stack.enter_context(with_forwards(forwards))
        yield


class Trace(Dataflow):
    """Making one runs the loss. It raises `NoGraph` if no stage could."""

    looks_inside = True

    def __init__(
        self, objective: Objective, batch: Batch, samples: range, of_parameter: Mapping[str, int] | None = None
    ) -> None:
        """Without `of_parameter`, each unit's first call opens a level, if it has parameters that are new."""
        self.parameters = dict(objective.model.named_parameters())
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        super().__init__(units_of(objective.model), names, draws_on_cpu=False)
        self.of_parameter = dict(of_parameter or {})
        self.reads: set[Read] = set()
        self.barriers: dict[int, str] = {}
        """The levels that can't begin a stage, each with the reason."""
        self.couplings = Couplings()
        self.classes: dict[str, type] = {}
        self._objective = objective
        self._batch = batch
        self.samples = samples
        self._blocks = repeated_blocks(objective.model)
        self._made: dict[str, int] = {}
        """The level of each call, and of each of its outputs."""
        self._outputs: dict[str, Tensor] = {}  # On the meta device.
        self._head: dict[str, Any] = {}
        self._numbers: dict[str, tuple[int, Any]] = {}
        self._keys = defaultdict[int, list[Hashable]](list)
        self._flops: dict[int, float] = {}  # So far, when each level ended.
        self._held = defaultdict[int, int](int)
        self._counter = torch_compat.flop_counter()
        with self.undone("keep"):
            self.outcome = self._follow()
        self._number_the_unused()

    @property
    def count(self) -> int:
        return max(self.of_parameter.values(), default=0) + 1

    @property
    def takes_statistics(self) -> bool:
        norms = (m for m in self._objective.model.modules() if isinstance(m, BatchNorm))
        return bool(self.couplings.statistics) or any(m.training or not m.track_running_stats for m in norms)

    def model(self, *, draws_on_cpu: bool = False) -> Model:
        levels = {name: self._level_of(unit) for name, unit in self._units.items()}
        return Model(self._units, self._names, levels, self.classes, draws_on_cpu)

    def verify(self) -> None:
        """Run it once more as stages, cut in the middle and as late as can be. What passes in Python shows only so."""
        possible = [level for level in range(1, self.count) if level not in self.barriers]
        cuts = sorted({*possible[len(possible) // 2 :][:1], *possible[-1:]})
        result: Any = Message([])
        cause = "it gives another value"
        try:
            for start, stop in itertools.pairwise([0, *cuts, self.count]):
                with self.undone("keep"), _without_saving():
                    result = self._pass(range(start, stop), result).run(self._objective, self._batch, self.samples, 0)
            if _are_close(result, self.outcome, tolerance_of(self._objective)):
                return
        except (Error, Replan):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = f"it raises {error!r}"
        raise refusal(f"when earlier blocks are left out {cause}, so they must hand on more than their results")

    def costs(self, stored_bytes: Mapping[str, int], activations: Activations) -> LevelCosts:
        levels = range(self.count)
        users = [{r.origin for r in self.reads if r.origin in self.parameters and r.level == n} for n in levels]
        stored, loans, gradients = storage_costs(self.of_parameter, users, self.parameters, stored_bytes)
        crossing = [
            None if level + 1 in self.barriers else sum(self._outputs[x].nbytes for x in self._crossing(level + 1))
            for level in levels
        ]
        totals = numpy.maximum.accumulate([0, *(self._flops.get(level, 0) for level in levels)])
        work = numpy.ones((self.count, 3)) * [1, 1, 0]
        held = [self._held[level] for level in levels]
        for level, names in enumerate(users):
            trained = sum(self.parameters[name].numel() for name in names if self.parameters[name].requires_grad)
            backward = 1 + trained / (sum(self.parameters[name].numel() for name in names) or 1)
            if activations != "keep" and any(self._made.get(f"{block}#1") == level for block in self._blocks):
                held[level] = min(held[level], crossing[level - 1] or held[level])
                backward += 1
            work[level] += (totals[level + 1] - totals[level]) * numpy.array([1, backward, 0])
        return LevelCosts(len(self.samples), work, stored, held, [0] * self.count, crossing, loans, gradients)

    def timers(self) -> list[tuple[Hashable, Callable[[], Clocks]]]:
        """For each level: what is equal for those that do the same, and a function that times it within `undone`."""
        keys = [(len(self.samples), level == self.count - 1, *self._keys[level]) for level in range(self.count)]
        return [(key, functools.partial(self._time, level)) for level, key in enumerate(keys)]

    # As the loss runs.

    def unit(self, name: str, call: str, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        unit = self._units[name]
        self._flops[self.level] = self._counter.get_total_flops()
        own = [self._names[id(parameter)] for parameter in unit.parameters()]
        if new := [each for each in own if each not in self.of_parameter]:
            self.level += bool(self._made)
            self.of_parameter |= dict.fromkeys(new, self.level)
        self.level = max(self.level, self._level_of(unit))
        if name in self._blocks:
            self._bar(self._level_of(unit), f"it calls {name} again after later blocks")
        self._made[call] = self.level
        self.read(self.origins(arguments.values()) | frozenset(own))
        tensors = [leaf for leaf in (*arguments.values(), *unit.parameters()) if isinstance(leaf, Tensor)]
        self._keys[self.level].append((type(unit), *((x.shape, x.requires_grad) for x in tensors)))
        result = self.marked(call, run(), arguments, self._note_output)
        shapes = [list(leaf.shape) for leaf in arguments.values() if isinstance(leaf, Tensor)]
        self._head[call] = shapes, outline_of(result, arguments, name, self.classes)
        return result

    def read(self, origins: Origins, *, onwards: bool = False) -> None:
        for origin in origins:
            call = origin.removeprefix(INSIDE)
            if call != origin and call != self.running:
                self._bar(
                    self._made[call], f"{call.partition('#')[0]} hands a tensor on by another way than its result"
                )
            elif call == origin:
                if origin in self.parameters:
                    self.of_parameter.setdefault(origin, self.level)
                self.reads.add(Read(origin, self.level, onwards and not self.running))

    def to_python(self, origins: Origins, place: str, run: Callable[[], Any]) -> Any:
        self._numbers[place] = self.level, super().to_python(origins, place, run)
        return self._numbers[place][1]

    def _follow(self) -> Outcome:
        objective = self._objective
        weights = {parameter.untyped_storage() for parameter in self.parameters.values()}
        shapes = {tuple(sorted(parameter.shape)) for parameter in self.parameters.values()}  # Of autocast's copies.
        seen = weakref.WeakSet[Any](weights)

        def count(tensor: Tensor) -> None:
            with torch_compat.without_torch_function():
                is_cast = objective.autocast_dtype and tuple(sorted(tensor.shape)) in shapes
                if tensor.layout == torch.strided and not is_cast and tensor.untyped_storage() not in seen:
                    seen.add(tensor.untyped_storage())
                    self._held[self.level] += tensor.untyped_storage().nbytes()

        objective = dataclasses.replace(objective, contexts=[*objective.contexts, self.following])
        seed_generators(0, objective.device)
        with _without_saving(count), self._counter:
            outcome = objective_read_by(self, objective, self._batch, self.samples)
        self._flops[self.level] = self._counter.get_total_flops()
        return outcome._replace(mean=outcome.mean.detach(), carry=outcome.carry is not None or None)

    def _note_output(self, origin: str, tensor: Tensor) -> Tensor:
        self._made[origin] = self.level
        self._outputs[origin] = torch.empty_like(tensor, device="meta").requires_grad_(tensor.requires_grad)
        return tensor.clone()  # If the unit has also kept it somewhere, a read from there must show.

    def _bar(self, made: int, reason: str) -> None:
        for level in range(made + 1, self.level + 1):
            self.barriers.setdefault(level, reason)

    def _level_of(self, unit: nn.Module) -> int:
        return max((self.of_parameter[self._names[id(parameter)]] for parameter in unit.parameters()), default=0)

    def _number_the_unused(self) -> None:
        """A parameter that this call hasn't read follows the one before it in the model."""
        levels = itertools.accumulate(self.parameters, lambda last, name: self.of_parameter.get(name, last), initial=0)
        self.of_parameter = dict(zip(self.parameters, list(levels)[1:], strict=True))

    # Afterwards.

    def _crossing(self, cut: int) -> list[str]:
        later = read_by(self.reads, range(cut, self.count))
        return [origin for origin in self._outputs if self._made[origin] < cut and origin in later]

    def _pass(self, levels: range, arrived: Message) -> StagePass:
        later = read_by(self.reads, range(levels.stop, self.count)) if levels.stop < self.count else None
        return StagePass(self.model(), levels, arrived, needed_later=later)

    def _time(self, level: int) -> Clocks:
        """On made-up inputs. The time that it takes to get to the level doesn't count."""
        device = self._objective.device
        inputs = {origin: self._outputs[origin] for origin in self._crossing(level)}
        head = {
            "calls": {call: outline for call, outline in self._head.items() if self._made[call] < level},
            "numbers": {place: number for place, (made, number) in self._numbers.items() if made < level},
            "tensors": {origin: like.requires_grad for origin, like in inputs.items()},
        }
        made_up = [torch.full_like(x, 0.1 * x.is_floating_point(), device=device) for x in inputs.values()]
        outputs: list[Any] = []

        def forward(stop: int) -> None:
            stage = self._pass(range(level, stop), Message(made_up, head))
            result = stage.run(self._objective, self._batch, self.samples, 0)
            outputs[:] = [result.mean] if isinstance(result, Outcome) else result.tensors

        def backward() -> None:
            if learning := [tensor for tensor in outputs if tensor.requires_grad]:
                propagate(learning, [tensor.detach() for tensor in learning])

        try:
            on_the_way = both_clocks(functools.partial(forward, level), device)
            wall, own = numpy.subtract(both_clocks(functools.partial(forward, level + 1), device), on_the_way)
            return [(max(wall, 0), max(own, 0)), both_clocks(backward, device), (0, 0)]
        except Missing as error:
            raise ValueError("The made-up inputs have taken another branch.") from error

    @contextlib.contextmanager
    def undone(self, activations: Activations) -> Iterator[None]:
        """The model has stand-in weights inside, and is afterwards as it was."""
        objective = self._objective
        move_buffers(objective.model, objective.device)
        trained = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        with contextlib.ExitStack() as undo:
            undo.callback(Attributes(objective.model.modules()).restore)
            undo.callback(Snapshot(buffer_slots(objective.model)).restore)
            undo.callback(torch.clear_autocast_cache)
            for parameter in trained:
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            undo.enter_context(torch_compat.without_gradient_hooks(trained))
            undo.enter_context(stand_ins(self.parameters, objective.device))
            undo.enter_context(private_generators(0, objective.device))
            undo.enter_context(self.couplings.noted())
            undo.enter_context(ready(objective, self._units, activations))
            yield


def read_by(reads: Collection[Read], levels: range) -> set[str]:
    return {read.origin for read in reads if read.is_by(levels)}


def _without_saving(hear: Callable[[Tensor], None] = lambda _: None) -> contextlib.AbstractContextManager[None]:
    """Autograd builds its graph as usual, and keeps no tensor for it."""
    return torch.autograd.graph.saved_tensors_hooks(hear, lambda nothing: nothing)


def _are_close(one: Outcome, other: Outcome, tolerance: float) -> bool:
    got, wanted = (
        [float(x) for x in (each.mean.detach(), each.weight, *each.metrics.values())] for each in (one, other)
    )
    return len(got) == len(wanted) and numpy.allclose(got, wanted, tolerance, 1e-9, equal_nan=True)
