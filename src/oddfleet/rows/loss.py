"""What a loss function returns."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Loss(NamedTuple):
    """The full answer of a loss function, which may also return just `mean` or `(mean, count)`."""

    mean: Tensor
    """The loss, as a mean over its terms."""
    count: Tensor | float | None = None  # type: ignore[assignment]
    """The weight of those terms, such as the number of labelled tokens. None means the number of rows."""
    metrics: Mapping[str, Tensor | float] | None = None
    """Other means over the same terms."""
    carry: Any = None
    """State with rows first, such as an LSTM's, which `Trainer.step` hands back for all rows."""


LossFunction = Callable[[Any, Any], Tensor | tuple[Any, ...]]
