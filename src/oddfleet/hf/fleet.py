"""`oddfleet.Trainer`, with the few more calls that a loop of someone else's needs."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from oddfleet.config.results import BackwardResult
from oddfleet.data.batch import LoadedBatch, Position
from oddfleet.data.loading import Items
from oddfleet.data.loss import LossFunction
from oddfleet.engine.trainer import Trainer
from oddfleet.state.memory import free_host_bytes

_STREAM = "a loader's batches"


class FleetTrainer(Trainer):
    @property
    def is_split(self) -> bool:
        return self._state.sharded_state.is_split

    @property
    def has_the_model(self) -> bool:
        """Whether every rank has all of it, and the same."""
        return not (self.is_split or self._engine.parallelism.sync.local)

    def given(self, data: Any, examples: Sequence[Any], collate: Callable[[list[Any]], Any]) -> LoadedBatch:
        """A batch that is collated already. If it can't be cut, its parts are collated from the examples."""
        size = len(examples)
        items = Items(size, (self.steps,), None, collate, dict(enumerate(examples)))
        # With a split of one entry, it is shared out only when it runs.
        return LoadedBatch(data, range(size), (size,), Position(_STREAM, 0, 0), items, is_given=True)

    def add(self, batch: Any, loss: LossFunction, *, last: bool) -> BackwardResult:
        """`backward`, as torch means it: the calls' losses are summed."""
        with self._handover.call(self._name_of_backward()):
            self._engine.backward(batch, loss, last=last, keep=False, alone=True)
            return self._engine.latest_result()

    def of_main(self, topic: str, value: Any) -> Any:
        """The main rank's JSON value."""
        with self._handover.call(topic):
            return self._group.exchange(topic, value)[0]

    def close_with(self, names: Collection[str]) -> None:
        """Close, with these parameters whole on every rank. The caller sees to the others, which stay placeholders."""
        with self._handover.call("the end of training"):
            self._engine.parallelism.catch_up_spares()
            self._state.sharded_state.gather(names)
        self.close()
        self._handover.take_back(may_talk=False)

    def close_if_whole(self) -> bool:
        """Close, if that leaves every rank with the trained model. Else it stays usable through this trainer."""
        sharded_state = self._state.sharded_state
        with self._handover.call("the end of training"):
            has_room = not sharded_state.is_split or sharded_state.may_hand_back(free_host_bytes(self._group))
            if not all(self._group.exchange("the room for the model", has_room)):
                return False
        if self._engine.parallelism.sync.local:  # Each replica has weights of its own.
            self.load_state_dict(self.state_dict())
        self.close()
        return True
