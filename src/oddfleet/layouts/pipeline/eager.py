"""Stages without a graph. Each runs the user's own loss, and of the model's units only its own.

So they take what no capture can: 4-bit layers, Triton kernels, branches on activations. `dataflow.py` has the terms,
`trace.py` the dry run that finds where a cut is exact, and `stage_pass.py` one stage's forward pass.
"""

import contextlib
import functools
import json
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy
from torch import Tensor, nn

from oddfleet.comm.group import Group
from oddfleet.comm.transfer import Kinds, Message
from oddfleet.config.errors import Cause, Error, NewPath, Replan
from oddfleet.config.fleet import round_alike
from oddfleet.config.options import Pipeline
from oddfleet.config.profile import Profile
from oddfleet.data.batch import Batch
from oddfleet.data.loss import Outcome
from oddfleet.data.modes import derive_seed
from oddfleet.data.splitting import Splitting
from oddfleet.layouts.driver import Context, Driver
from oddfleet.layouts.pipeline.captured import Check
from oddfleet.layouts.pipeline.cost import Levels, timed, together
from oddfleet.layouts.pipeline.dataflow import Read, refusal, units_of
from oddfleet.layouts.pipeline.runtime import Flight, Staged, TiedWeights
from oddfleet.layouts.pipeline.stage_pass import Missing, StagePass
from oddfleet.layouts.pipeline.stages import Stages
from oddfleet.layouts.pipeline.trace import Couplings, Trace, read_by, ready
from oddfleet.state.buffers import buffer_slots
from oddfleet.state.guard import Keeper, absent
from oddfleet.state.shard import placeholder
from oddfleet.torch_compat import BatchNorm

_MOST_PATHS = 32  # For which the loss is traced. After that, only a missing value or weight is still noticed.


class _Known:
    """What dry runs have shown of one loss in one phase, and what its passes have added. A replica agrees on it."""

    def __init__(self) -> None:
        self.reads: set[Read] = set()
        self.barriers: dict[int, str] = {}
        self.places: set[Hashable] = set()
        """This rank's own: those in the loss that have been reached."""
        self.traces = 0


class _Microbatch(NamedTuple):
    samples: range
    stages: "EagerStages"
    seed: int
    changed_buffers: Collection[str]
    signature: int = 0

    def parameters(self, chunk: int) -> Collection[str]:
        return self.stages.parameters[chunk]

    def kinds(self, chunk: int) -> None:
        return None

    def forward(self, chunk: int, batch: Batch, arrived: Message, weight: Callable[[str], Tensor]) -> Flight:
        return self.stages.forward(chunk, self.samples, self.seed, arrived)


class EagerStages(Keeper):
    def __init__(self, options: Pipeline, context: Context, check: Check, between_units: Callable[[], None]) -> None:
        """`between_units` is called often during a pass."""
        self._options = options
        self._context = context
        self._check = check
        self._between_units = between_units
        self._units = units_of(context.objective.model)
        self._known = weakref.WeakKeyDictionary[Splitting, _Known]()
        self._classes: dict[str, type] = {}
        self._of_parameter: Mapping[str, int] = {}
        self._first: Trace | None = None
        """The trace of the plan, until a step has taken it over."""
        self._news: list[NewPath] = []
        self._pass: StagePass | None = None
        self._driver: Driver | None = None
        self._present = _Known()
        """Of the loss that is running."""
        self._places: frozenset[Hashable] = frozenset()
        """Those that the latest trace has reached."""
        self._absent: dict[str, nn.Parameter] = {}
        self.parameters: list[set[str]] = []
        """Those that each chunk uses on the present batch."""

    def levels(self, driver: Driver, few: range, stages: int) -> Levels:
        context = self._context
        activations = self._options.activations
        trace = together(context.group, functools.partial(self._trace, driver, few, None))
        of_parameter = context.group.exchange("the levels", trace.of_parameter)[0]
        if trace.barriers and trace.count - len(trace.barriers) < stages:
            raise refusal(next(iter(trace.barriers.values())))
        self._first = trace

        def time(many: range) -> dict[int, numpy.ndarray]:
            with driver.terms.used_for("dry run"):
                traces = [trace]
                if len(many) > len(few):
                    traces.append(Trace(context.objective, driver.batch, many, of_parameter))
                timers = [each.timers() for each in traces]
                runs = dict(reversed([timer for own in timers for timer in own]))
                with trace.undone(activations):
                    seconds = timed([[key for key, _ in own] for own in timers], runs)
            return {len(each.samples): own for each, own in zip(traces, seconds, strict=True)}

        return Levels(
            of_parameter,
            trace.costs(context.sharded_state.stored_bytes(), activations),
            functools.partial(self._level_of, of_parameter),
            time,
            bool(trace.couplings.all_rows),
            trace.takes_statistics,
        )

    def adopt(self, of_parameter: Mapping[str, int], stages: Stages) -> None:
        if of_parameter != self._of_parameter:
            self._known.clear()
        self._of_parameter = of_parameter
        count = max(of_parameter.values()) + 1
        self._chunks = [range(count)[some] for some in stages.levels(count)]

    def profile(self, driver: Driver) -> Profile:
        trace = self._learn(driver, driver.batch.first(self._few(driver)), self._context.group)
        order = sorted(self._of_parameter, key=self._of_parameter.__getitem__)
        tables = {
            name: m for name, m in self._context.objective.model.named_modules() if getattr(m, "sparse", 0) is True
        }
        return Profile(
            gradient_order=order[::-1],
            sparse=[f"{name}.weight" for name in tables],
            terms_per_sample=trace.outcome.weight / len(trace.samples),
            couples_samples=bool(trace.couplings.all_rows),
            shares_statistics=bool(trace.couplings.statistics),
            carries=trace.outcome.carry is not None,
        )

    def microbatches(self, driver: Driver, parts: Sequence[range], seed: int) -> Sequence[Staged]:
        news, self._news = self._news, []
        if not parts:
            return []
        starts = {each.sample for each in news if each.sample in driver.samples}
        if driver.terms.splitting not in self._known:
            starts.add(driver.samples.start)
        for start in sorted(starts):
            samples = range(start, driver.samples.stop)[: None if driver.keeps_passes else self._few(driver)]
            self._learn(driver, samples, self._context.replica)
        known = self._present = self._known[driver.terms.splitting]
        known.reads |= {Read(*fields) for each in news for fields in json.loads(each.needs or "[]")}
        if barred := [chunk.start for chunk in self._chunks if chunk and chunk.start in known.barriers]:
            raise refusal(known.barriers[barred[0]])

        self._driver = driver
        self.parameters = [read_by(known.reads, chunk) & self._of_parameter.keys() for chunk in self._chunks]
        model = self._context.objective.model
        changed = [slot.name for slot in buffer_slots(model) if slot.of_batch_norm and slot.module.training]
        return [_Microbatch(samples, self, derive_seed(seed, samples.start), changed) for samples in parts]

    def recover(self, causes: set[Cause]) -> None:
        self._news += [cause for cause in causes if isinstance(cause, NewPath)]

    @contextlib.contextmanager
    def running(self, tied: TiedWeights) -> Iterator[None]:
        context = self._context
        with tied.in_the_model() as borrowed:
            self._absent = {name: p for name, p in context.sharded_state.lacking.items() if name not in borrowed}
            with absent(self._absent, self), ready(context.objective, self._units, self._options.activations):
                yield
        # Only the stage that has changed one would know. No dry run need show it, as with a running maximum.
        backprop = self._driver and self._driver.backprop
        if backprop and (changed := backprop.buffers.before.changes()):
            raise refusal(f"it changes the buffer {next(iter(changed))}")
        self._driver = None

    def forward(self, chunk: int, samples: range, seed: int, arrived: Message) -> Flight:
        assert self._driver
        known = self._present
        terms = self._driver.terms
        levels = self._chunks[chunk]
        is_last = chunk + 1 == len(self._chunks)
        later = None if is_last else read_by(known.reads, range(levels.stop, self._chunks[-1].stop + 1))
        stage = self._pass = StagePass(
            self._model, levels, arrived, needed_later=later, absent=self._absent, between_units=self._between_units
        )
        couplings = Couplings()
        try:
            with couplings.noted():
                result = stage.run(self._context.objective, self._driver.batch, samples, seed)
        except Missing as missing:
            if known.reads >= {*missing.reads}:
                raise refusal(f"it needs {missing.reads[0].origin}, which no earlier stage has computed") from None
            raise Replan(NewPath(samples.start, json.dumps(missing.reads))) from None
        finally:
            self._pass = None
        self._check(samples, bool(couplings.all_rows), bool(couplings.statistics) or self._has_norms())
        path = terms.passes[-1].path if terms.passes else frozenset()
        if not path <= known.places and known.traces < _MOST_PATHS:
            known.places |= path  # The stand-in weights may not take it.
            raise Replan(NewPath(samples.start))

        outputs = (
            [result.mean]
            if isinstance(result, Outcome)
            else [x for x in result.tensors if x is not None and x.requires_grad]
        )
        return Flight(result, stage.inputs, outputs, _kinds(stage.inputs), _kinds(outputs))

    def whole(self, name: str) -> Tensor:
        """The glue may compute with a weight that is elsewhere, as long as nothing reads the result."""
        if self._pass is None:
            raise refusal(f"backward needs {name}, which is on another stage. Checkpoint each block by itself")
        if self._pass.running:
            self._pass.read(frozenset([name]))
        parameter = self._absent[name]
        return placeholder(parameter.shape, parameter.dtype, self._context.group.device)

    def _few(self, driver: Driver) -> int:
        return 1 if driver.batch.holds_microbatches else 2

    def _has_norms(self) -> bool:
        return any(norm.training or not norm.track_running_stats for norm in self._norms)

    @functools.cached_property
    def _norms(self) -> list[BatchNorm]:
        return [module for module in self._context.objective.model.modules() if isinstance(module, BatchNorm)]

    def _learn(self, driver: Driver, samples: range, group: Group) -> Trace:
        """Trace these samples, and add what any rank of the group has found to what is known."""
        first, self._first = self._first, None

        def traced() -> Trace:
            if first and first.of_parameter == self._of_parameter and driver.phase == "training":
                return first
            return self._trace(driver, samples, self._of_parameter)

        trace = together(group, traced)
        known = self._known.setdefault(driver.terms.splitting, _Known())
        known.traces += 1
        known.places |= self._places
        for reads, barriers in group.exchange("the reads", [list(trace.reads), list(trace.barriers.items())]):
            known.reads |= {Read(*fields) for fields in reads}
            known.barriers |= dict(barriers)
        self._classes |= trace.classes
        model = trace.model(draws_on_cpu=not round_alike(self._context.replica.members))
        self._model = model._replace(classes=self._classes)
        return trace

    def _trace(self, driver: Driver, samples: range, of_parameter: Mapping[str, int] | None) -> Trace:
        self._refuse_side_effects(driver.terms.splitting)
        with driver.terms.used_for("dry run"):
            trace = Trace(self._context.objective, driver.batch, samples, of_parameter)
            self._places = driver.terms.passes[-1].path if driver.terms.passes else frozenset()
            trace.verify()
        return trace

    def _refuse_side_effects(self, splitting: Splitting) -> None:
        """Those that only the stage that has them would know of, or that several would repeat."""
        inside = {id(module) for unit in self._units.values() for module in unit.modules()}
        if splitting.buffer_rules:
            raise refusal(f"it changes the buffer {next(iter(splitting.buffer_rules))}")
        if splitting.effects.generators:
            raise refusal("it draws from a generator of its own")
        if names := [name for holder, name in splitting.effects.counters if id(holder) in inside]:
            raise refusal(f"a block counts its calls in {names[0]}")

    def _level_of(self, of_parameter: Mapping[str, int], module: str) -> int:
        """A module without parameters begins its stage at the next that has some."""
        names = [name for name, _ in self._context.objective.model.named_modules()]
        if any(module.startswith(f"{unit}.") for unit in self._units):
            raise Error(f"Stages without a graph can't be cut inside a block, as at {module}. Name a whole block.")
        unit = next((name for name in names[names.index(module) :] if name in self._units), None)
        return min((level for name, level in of_parameter.items() if name.startswith(f"{unit}.")), default=0)


def _kinds(tensors: Sequence[Tensor]) -> Kinds:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
