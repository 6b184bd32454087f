"""`run_on_ray`: a function, from a notebook or a script, on every rank of a Ray cluster. Ray serializes it."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from oddfleet.config.errors import Error
from oddfleet.launch.cluster.driver import require_ray, run_on_cluster
from oddfleet.launch.cluster.node import RESULT, pack
from oddfleet.launch.rounds import DEFAULT_RESTARTS, read_limits

T = TypeVar("T")

_FUNCTION = "oddfleet-function"


def run_on_ray(
    function: Callable[[], T],
    address: str | None = None,
    *,
    nodes: int | str | None = None,
    ranks: int | None = None,
    backend: str | None = None,
    max_restarts: int = DEFAULT_RESTARTS,
) -> T:
    """Calls `function()` on every rank, and returns the main rank's result. An exception comes back as an `Error`.

    It is called anew whenever a node leaves or joins, so it should resume from a checkpoint.

    Args:
        function: Makes a `Trainer` and trains. It may use what a notebook has defined.
        address: The cluster's, as for `ray.init`. Default: the connection that is open, or this machine's cluster.
        nodes: The least and the most nodes, as in `"2:4"`. Default: all that are there.
        ranks: How many in all. Default: one on every GPU, and one on every node without.
        backend: `"gloo"` or `"nccl"`. Default: NCCL if every rank has a GPU.
        max_restarts: How often to start again after losing a node or a rank.
    """
    limits = read_limits(nodes, max_restarts)
    if not callable(function):
        raise Error(f"run_on_ray takes a function, not a {type(function).__name__}. Pass it without calling it.")
    require_ray()
    from ray import cloudpickle

    try:
        payload = cloudpickle.dumps(function)
    except Exception as error:
        raise Error(f"The function can't be sent to the nodes: {error}. Make that object inside it.") from error
    parcel = pack(["-m", __name__, _FUNCTION, RESULT], {_FUNCTION: payload, RESULT: b""})
    outcome, result = run_on_cluster(parcel, address, limits, ranks, backend)
    if outcome.failure:
        raise Error(outcome.failure.describe())
    if outcome.status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.status:
        raise SystemExit(outcome.status)
    if not result:
        raise Error("The function exited on the main rank. Let it return instead.")
    return cloudpickle.loads(result)  # type: ignore[no-any-return]


def _call(function_file: str, result_file: str) -> None:
    from ray import cloudpickle

    result = cloudpickle.loads(Path(function_file).read_bytes())()
    if os.environ["RANK"] == "0":
        Path(result_file).write_bytes(cloudpickle.dumps(result))


if __name__ == "__main__":
    _call(*sys.argv[1:])
