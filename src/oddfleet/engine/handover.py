"""The model between the trainer's calls, when it is the script's.

What a rank doesn't hold must not be read or written there, and nor must a gradient before its update. Under a named
layout that is refused. Under `auto` a script must mean the same whichever plan the timings have chosen, so there a
model that fits every rank is made whole at the first touch, and stays so. One rank may touch it alone, as the main
rank does to save it. So each call then begins by asking whether a rank is waiting for that, and so does the exit.
"""

import atexit
import contextlib
import dataclasses
import functools
import sys
import warnings
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from oddfleet.config.errors import Error
from oddfleet.config.options import Data
from oddfleet.config.topology import Topology
from oddfleet.engine.engine import Engine
from oddfleet.state.guard import Keeper, absent, gradients_absent
from oddfleet.state.hooks import needs_the_whole_model
from oddfleet.state.start import send_what_differs

_BETWEEN = "the use of the model between two calls"
_SPLIT = (
    "This model's weights are split over several ranks, so {} can't be used directly. On every rank, do that inside "
    "`with trainer.gathered():`, or call trainer.predict(batch) for the model's output, or trainer.state_dict() or "
    "trainer.load_state_dict(). Or pass layout='data', which keeps the model whole on every rank."
)
_CLOSED = (
    "This model's weights were split over several ranks, and their trainer is closed. Take them before that, with "
    "trainer.gathered(), trainer.state_dict() or trainer.export(), or build the model anew and load a checkpoint."
)
_PENDING = (
    "Between backward and update, a gradient is only this rank's part of a sum, so it can't be read, changed or "
    "cleared. Read it after update, clip it with clip_norm, or change it with register_hook."
)


class Handover(Keeper):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = engine.state
        self._guards = contextlib.ExitStack()
        self._is_yielding = False
        """Whether a touch makes the model whole."""
        self._is_gathered = False
        self._is_closed = False
        self._hand_over()

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        """One of the trainer's, in which the model is its own again."""
        group = self._state.group
        if group.in_call or self._is_closed:  # Which the group refuses.
            with group.call(name):
                yield
            return
        if self._is_gathered and name.startswith(("step", "backward", "update", "gathered", "load")):
            raise Error(f"{name} was called inside trainer.gathered(). Call it after that block.")
        try:
            if self._is_yielding:
                self._meet(wants=False)
            with group.call(name):
                self._guards.close()
                yield
        finally:
            self._hand_over()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """The main rank's changes are kept."""
        engine = self._engine
        state = self._state
        with self.call("gathered"):
            if engine.pending:
                raise Error("gathered was called between backward and update. Call it after update.")
            engine.require_whole()
            before = engine.parallelism
            before.sync.settle()
            is_split = state.sharded_state.is_split
            if is_split and before.sync.local:
                raise Error("Under a local sync, a split model can't be gathered. Use trainer.state_dict().")
            decisions = before.membership.broadcast("the layout's decisions", before.layout.state_dict())
            sync_state = before.sync.state_dict() if is_split else {}
            if is_split:
                self._make_whole()
        self._is_gathered = True
        try:
            yield
        finally:
            self._is_gathered = False
        with self.call("the end of gathered"):
            if not engine.parallelism.sync.local:
                send_what_differs(state.group, [shard.tensor for shard in state.weights.shards()], 0)
            if is_split:
                engine.reconfigure(before.topology, keeps_sync=True)
                if decisions:
                    engine.parallelism.layout.load_state_dict(decisions)
                engine.parallelism.sync.load_state_dict(sync_state)

    def take_back(self, *, may_talk: bool) -> None:
        """Before the trainer closes."""
        if self._is_yielding and may_talk:
            self._meet(wants=False)
        self._is_yielding = False
        self._drop_guards()

    def close(self) -> None:
        """A model that is still split stays guarded."""
        self._is_closed = True
        self._hand_over()

    def whole(self, name: str) -> Tensor:
        self._touch(name)
        parameter: Tensor = self._state.sharded_state.parameters[name]
        return parameter

    def before_assignment(self, name: str) -> None:
        self._touch(name)

    def _gradient(self, name: str) -> Tensor:
        if self._engine.pending:
            raise Error(_PENDING)
        self._touch(f"the gradient of {name}")
        parameter = self._state.sharded_state.parameters[name]
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

    def _touch(self, what: str) -> None:
        if self._is_closed:
            raise Error(_CLOSED)
        if not self._state.sharded_state.is_split:  # Another gradient has brought all back.
            return
        if self._is_yielding:
            self._meet(wants=True)
            self._hand_over()
        if self._state.sharded_state.is_split:
            raise Error(_SPLIT.format(what))

    def _meet(self, *, wants: bool) -> None:
        """Make the model whole if any rank asks. The workers wait for no spare, unless the main rank is one."""
        state = self._state
        group = state.group
        parallelism = self._engine.parallelism
        with group.call(_BETWEEN):
            self._guards.close()
            wants |= needs_the_whole_model(state.sharded_state, state.update.optimizers)
            if not parallelism.topology.has_spares or 0 not in parallelism.topology.workers:
                wants = any(group.exchange("the wish for the whole model", wants))
            else:
                wants = any(parallelism.workers.exchange("the wish for the whole model", wants))
                announcement = group.post("the workers' wish", wants, b"")  # The next exchange collects it.
                if parallelism.membership.is_spare:
                    wants = group.collect(announcement)[0].head["value"]
            if wants:
                if group.rank == 0:
                    warnings.warn(
                        f"The script uses the model between steps, so every rank now holds all of it, though "
                        f"{parallelism.topology.layout} was faster. To keep that, use it inside trainer.gathered().",
                        stacklevel=5,
                    )
                self._make_whole()
                self._is_yielding = False

    def _make_whole(self) -> None:
        state = self._state
        data = Data(activations=state.settings.layout.activations)
        with state.sharded_state.moving_gradients(), torch.inference_mode(False):
            self._engine.reconfigure(Topology.of(data, state.group.size), keeps_sync=True)

    def _hand_over(self) -> None:
        self._drop_guards()
        engine = self._engine
        sharded_state = self._state.sharded_state
        guards = self._guards
        self._is_yielding = sharded_state.is_split and engine.planner.fits_every_rank and not self._is_closed
        guarded = sharded_state.parameters if self._is_yielding else sharded_state.lacking
        if engine.pending:
            guards.enter_context(gradients_absent(sharded_state.parameters, _Gradients(self._gradient), _PENDING))
        elif self._state.progress.batches and not self._is_closed:
            guards.enter_context(gradients_absent(guarded, _Gradients(self._gradient)))
        if not sharded_state.is_split:
            return
        for optimizer, groups in zip(self._state.update.optimizers, sharded_state.groups(), strict=True):
            guards.enter_context(self._guarding(optimizer, groups))
        guards.enter_context(absent(guarded, self))
        if self._is_yielding:
            atexit.register(self._at_exit)
            guards.callback(atexit.unregister, self._at_exit)

    def _drop_guards(self) -> None:
        with contextlib.suppress(Error):
            self._guards.close()

    @contextlib.contextmanager
    def _guarding(self, optimizer: Any, groups: list[list[str]]) -> Iterator[None]:
        """Under `auto` it seems to hold the model's own parameters, and to have all their state."""
        attributes = vars(optimizer)
        names = ["state_dict", "load_state_dict", *["state"] * (self._is_yielding and "state" in attributes)]
        own = {name: attributes[name] for name in names if name in attributes}
        shards = [group["params"] for group in optimizer.param_groups]

        def touched(name: str) -> Any:
            self._touch(f"the optimizer's {name}")
            return getattr(optimizer, name)

        for name in names:
            fetch = functools.partial(touched, name)
            attributes[name] = _Fetched(fetch) if name == "state" else functools.partial(_call_fetched, fetch)
        shown = list(zip(optimizer.param_groups, groups, shards, strict=True)) if self._is_yielding else []
        for group, members, _ in shown:
            group["params"] = [self._state.sharded_state.parameters[name] for name in members]
        try:
            yield
        finally:
            for group, members, held in shown:
                held.extend(group["params"][len(members) :])
                group["params"] = held
            for name in names:
                attributes.pop(name)
            attributes.update(own)

    def _at_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # After an uncaught exception, the others may be anywhere.
            with contextlib.suppress(Error):
                self._meet(wants=False)


@dataclasses.dataclass
class _Gradients(Keeper):
    fetch: Callable[[str], Tensor]

    def whole(self, name: str) -> Tensor:
        return self.fetch(name)


class _Fetched(UserDict[Any, Any]):
    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    @property
    def data(self) -> Any:  # type: ignore[override]
        return self._fetch()


def _call_fetched(fetch: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    return fetch()(*args, **kwargs)
