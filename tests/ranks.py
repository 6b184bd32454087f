"""Running a function on real ranks. They fork from a server that has imported torch, so a set starts in a moment."""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import time
import traceback
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import oddfleet
from oddfleet.launch.endpoint import LoopbackStore
from tests import hostcuda

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or an import that asks for a GPU would start CUDA in the server.
_CONTEXT = multiprocessing.get_context("forkserver")
_SECONDS = 280  # Just short of a test's own limit, so that the rank that hangs is named.


@functools.cache
def _server(stand_in):
    """`stand_in` is "cuda", "mps" or None."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(["tests.preload"])
    variables = hostcuda.environment() | {"HOSTCUDA_MPS": str(int(stand_in == "mps"))} if stand_in else {}
    with mock.patch.dict(os.environ, variables):
        server.ensure_running()
    return server, variables


def _lacking(devices):
    """The kind of GPU among these devices that this machine has too few of, if any."""
    if "mps" in devices:
        return None if torch.backends.mps.is_available() else "mps"
    highest = max((int(device.partition(":")[2]) for device in devices if device != "cpu"), default=-1)
    return "cuda" if highest >= torch.cuda.device_count() else None


def needs_gpus(devices):
    """Real ones, or else the stand-in."""
    reason = _lacking(devices) and hostcuda.why_unavailable()
    return pytest.mark.skipif(bool(reason), reason=f"this machine lacks {', '.join(devices)}, and {reason}")


needs_the_stand_in = pytest.mark.skipif(bool(hostcuda.why_unavailable()), reason=str(hostcuda.why_unavailable()))


def rank():
    return int(os.environ.get("RANK", 0))


@dataclass
class Failure:
    message: str
    ours: bool
    """Whether it is an oddfleet.Error."""
    traceback: str


def attempt(function, *args, **kwargs):
    """The function's result, or its `Failure`."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return Failure(str(error), isinstance(error, oddfleet.Error), traceback.format_exc())


def outcomes(count, function, *args, silent=(), devices=None, variables=None):
    """What `function(*args)` gives on each rank: a result, a `Failure`, or None on `silent` ranks, which never end.

    GPUs among `devices` that this machine lacks are the stand-in's.
    """
    server, inherited = _server(_lacking(devices or []))
    with LoopbackStore() as store:
        store.serve()
        pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(count)]
        processes = []
        try:
            for index, (_, writer) in enumerate(pipes):
                device = devices[index] if devices else "cpu"
                env = store.variables() | {"RANK": str(index), "WORLD_SIZE": str(count), "ODDFLEET_DEVICE": device}
                env["ODDFLEET_CACHE"] = os.environ["ODDFLEET_CACHE"]  # The server has that of an earlier test.
                env |= inherited | (variables or {})
                processes.append(_CONTEXT.Process(target=_main, args=(env, writer, function, args)))
                with mock.patch("multiprocessing.forkserver.connect_to_new_process", server.connect_to_new_process):
                    processes[-1].start()
                writer.close()
            deadline = time.monotonic() + _SECONDS
            return [None if index in silent else _receive(index, pipe[0], deadline) for index, pipe in enumerate(pipes)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def on_ranks(count, function, *args, **options):
    """Each rank's result. A failure on any fails the test."""
    return [succeeded(result) for result in outcomes(count, function, *args, **options)]


def succeeded(result):
    if isinstance(result, Failure):
        pytest.fail(result.traceback, pytrace=False)
    return result


def assert_refused(results, *words):
    """Every rank got an oddfleet.Error with these words."""
    for result in results:
        assert isinstance(result, Failure), f"no error, but {result!r}"
        assert result.ours, result.traceback
        for word in words:
            assert word in result.message, result.traceback


def distributed(fleet, **variables):
    """Makes a test run on so many CPU ranks, or on these devices, each of which asserts for itself."""

    devices = ["cpu"] * fleet if isinstance(fleet, int) else fleet.split(",")

    def decorate(body):
        @functools.wraps(body)
        def test(**fixtures):
            on_ranks(len(devices), _run_body, test, fixtures, devices=devices, variables=variables)

        return needs_gpus(devices)(test)

    return decorate


def _run_body(test, fixtures):
    try:
        test.__wrapped__(**fixtures)
    except pytest.fail.Exception as error:
        raise AssertionError(error) from error


def _receive(index, reader, deadline):
    assert reader.poll(max(0, deadline - time.monotonic())), f"rank {index} hangs"
    try:
        return pickle.loads(reader.recv_bytes())
    except EOFError:
        return Failure("died", False, f"rank {index} died")


def _main(env, writer, function, args):
    os.environ.update(env)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    multiprocessing.set_start_method("fork", force=True)  # For data workers, as in a user's script on Linux.
    writer.send_bytes(pickle.dumps(attempt(function, *args)))
