"""Weight decay and momentum on each rank's gradient, before it is compressed, as some papers have them."""

from collections.abc import Collection, Mapping

from torch import Tensor

from oddfleet.reducers.matrices import widened
from oddfleet.spec.syncs import ReducerOptions


class Momentum:
    """As in `Feedback`, a step's changes count only on `commit`."""

    def __init__(self, options: ReducerOptions) -> None:
        self.buffers: Mapping[str, Tensor] = {}
        self.active = bool(options.momentum or options.weight_decay)
        self._options = options
        self._staged: dict[str, Tensor] = {}

    def apply(self, name: str, gradient: Tensor, weight: Tensor) -> Tensor:
        """Edits `gradient`, which has 32 bits at least."""
        beta, kind = self._options.momentum, self._options.momentum_kind
        if self._options.weight_decay:
            gradient.add_(widened(weight), alpha=self._options.weight_decay)
        if not beta:
            return gradient
        buffer = self._staged[name] = gradient * (1 - beta if kind == "average" else 1)
        if name in self.buffers:
            buffer.add_(self.buffers[name], alpha=beta)
        return gradient.add_(buffer, alpha=beta) if kind == "nesterov" else gradient.copy_(buffer)

    def apply_late(self, name: str, gradient: Tensor) -> Tensor:
        """For a part of the ranks' mean gradient that came after `apply`. Every rank's buffer takes all of it."""
        beta, kind = self._options.momentum, self._options.momentum_kind
        if not beta:
            return gradient
        addition = gradient * (1 - beta if kind == "average" else 1)
        self._staged[name].add_(addition)
        return gradient.add(addition, alpha=beta) if kind == "nesterov" else addition

    def commit(self, unused: Collection[str]) -> None:
        self.buffers = {**self.buffers, **{name: b for name, b in self._staged.items() if name not in unused}}
        self.discard()

    def discard(self) -> None:
        self._staged = {}
