"""How ranks hand their parts of a trace to the main rank, since they may share no disk."""

import contextlib
import json
import math
import time
import zlib
from collections.abc import Iterator

import torch

from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.raw import from_bytes, host_bytes
from oddfleet.comm.transfer import Transfer
from oddfleet.report.trace_file import Part, encode
from oddfleet.spec.errors import Error

_PATIENCE_SECONDS = 10  # After a failure, when a rank may be frozen.


@contextlib.contextmanager
def closing_call(group: Group, *, failed: bool) -> Iterator[None]:
    """A call, if all ranks come to it in time. Those that are still in a step fail there first, and may come then."""
    try:
        call = _arrive(group, _PATIENCE_SECONDS if failed else math.inf)
    except Error:
        if failed:
            raise
        call = _arrive(group, _PATIENCE_SECONDS)
    with call:
        yield


def _arrive(group: Group, patience_seconds: float) -> contextlib.ExitStack:
    deadline = time.monotonic() + patience_seconds

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise Error("Not all ranks came to hand over their part of the trace.")

    with contextlib.ExitStack() as call, group.meanwhile(check_deadline):
        call.enter_context(group.call("close"))
        group.exchange("the unfinished trace")
        return call.pop_all()


def parts_on_main(group: Group, part: Part) -> list[Part]:
    """All ranks' there, and none elsewhere."""
    if group.size == 1:
        return [part]
    is_main, device, nothing = group.rank == 0, group.lane(BLOCKING).device, [0] * group.size
    mine = b"" if is_main else zlib.compress(encode(part))
    sizes = group.exchange("the size of the trace", len(mine))
    sent = from_bytes(mine, torch.uint8, [len(mine)]).to(device)
    into = Transfer(group, BLOCKING, sent, [len(mine), *nothing[1:]], sizes if is_main else nothing).wait()
    group.exchange("the end of the trace")  # Or a rank that closes next could take its part with it.
    return [part, *(json.loads(zlib.decompress(host_bytes(each))) for each in into.split(sizes)[1:])] if is_main else []
