import atexit
import gzip
import json
import os
import time
from collections import Counter, defaultdict

import pytest
import torch

import oddfleet
from oddfleet.engine import tracing
from oddfleet.report.chrome_trace import Operators, Process
from oddfleet.timer import Span
from tests import mixtures, toy
from tests.clock import wind
from tests.ranks import distributed, on_ranks, outcomes, rank


def read(path):
    data = path.read_bytes()
    trace = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)
    assert_tracks_nest(trace)
    return trace


def events(trace, category, pid=None, name=None):
    found = [event for event in trace["traceEvents"] if event.get("cat") == category]
    return [event for event in found if pid in (None, event["pid"]) and name in (None, event["name"])]


def steps(trace, pid):
    return [event["args"]["step"] for event in events(trace, "step", pid)]


def end(event):
    return event["ts"] + event["dur"]


def is_inside(event, others, margin=0):
    return any(other["ts"] - margin <= event["ts"] and end(event) <= end(other) + margin for other in others)


def assert_tracks_nest(trace):
    """Or Perfetto drops events."""
    tracks = defaultdict(list)
    for event in sorted((e for e in trace["traceEvents"] if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        enclosing = tracks[event["tid"]] = [other for other in tracks[event["tid"]] if end(other) > event["ts"] + 0.01]
        assert not enclosing or is_inside(event, enclosing[-1:], 0.01)
        enclosing.append(event)


def train(trainer, count, first=0):
    return [trainer.step(toy.batch(step)).loss for step in range(first, first + count)]


def in_own_folder(tmp_path):
    """As on hosts that share no disk."""
    (folder := tmp_path / str(rank())).mkdir()
    os.chdir(folder)
    return folder


@distributed(3)
def test_every_sync_is_traced_on_one_clock_and_trains_as_without(tmp_path):
    folder = in_own_folder(tmp_path)
    wind(1000 * rank())
    for index, sync in enumerate(["exact", "powersgd:rank=1", "gossip", "diloco:every=2"]):
        options = {"layout": "data", "sync": sync, "shares": (1, 2, 1), "microbatch_size": 3}
        with toy.trainer(**options) as plain, toy.trainer(**options) as traced:
            traced.trace(f"traces/{index}.json.gz", steps=3, warmup=2)
            losses = train(traced, 5)
            assert (folder / f"traces/{index}.json.gz").exists() == traced.is_main
            assert losses + train(traced, 4, first=5) == train(plain, 9)
        if rank():
            assert not list(folder.iterdir())
            continue
        trace = read(folder / f"traces/{index}.json.gz")
        for pid, passes in enumerate((1, 2, 1)):
            assert steps(trace, pid) == [3, 4, 5]
            expected = {"forward": 3 * passes, "backward": 3 * passes, "optimizer": 3}
            assert Counter(event["name"] for event in events(trace, "pass", pid)) == expected
            assert all(is_inside(event, events(trace, "step", pid)) for event in events(trace, "pass", pid))
            assert events(trace, "wait", pid)
            assert sum(event["args"]["bytes"] for event in events(trace, "transfer", pid)) > 0
        if sync == "exact":  # No rank updates before all have their gradients.
            margin = 2e6 * max(trace["otherData"]["clock_error_seconds"])
            assert margin < 1e8  # A tenth of what the clocks differ by.
            last_gradient = max(end(event) for event in events(trace, "pass", name="backward"))
            assert all(events(trace, "pass", pid, "optimizer")[-1]["ts"] > last_gradient - margin for pid in range(3))


@distributed(2)
def test_a_split_model_is_traced_and_still_made_whole_at_close(tmp_path):
    for layout in ("sharded", "experts"):
        torch.manual_seed(0)
        model = mixtures.Mixture().double()
        with toy.trainer(model, mixtures.loss, layout=layout, shares=(1, 1)) as trainer:
            trainer.trace(tmp_path / "run.json", steps=9)
            for step in range(3):
                trainer.step(mixtures.batch(step))
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        for pid in range(2) if trainer.is_main else ():
            trace = read(tmp_path / "run.json")
            assert steps(trace, pid) == [2, 3]
            assert len(events(trace, "pass", pid, "backward")) == 2
            assert events(trace, "transfer", pid)


@distributed(2)
def test_operators_lie_inside_their_passes_in_the_form_that_tensorboard_reads(tmp_path):
    with toy.trainer(layout="data", shares=(1, 1)) as trainer:
        trainer.trace(tmp_path / "run.pt.trace.json", steps=2, operators=True)
        train(trainer, 4)
        with torch.profiler.profile(), pytest.raises(oddfleet.Error, match="already running"):
            trainer.trace(tmp_path / "other.json", operators=True)
    if rank() == 0:
        trace = read(tmp_path / "run.pt.trace.json")
        for pid in range(2):
            linear = events(trace, "cpu_op", pid, "aten::linear")
            assert len(linear) == 4
            assert all(is_inside(event, events(trace, "pass", pid, "forward"), margin=100) for event in linear)
        marks = [event["name"] for event in trace["traceEvents"] if event["name"].startswith("ProfilerStep")]
        assert marks == ["ProfilerStep#2", "ProfilerStep#3"]
        owners = {(event["tid"], event["pid"]) for event in events(trace, "cpu_op")}
        assert len(dict(owners)) == len(owners)


@distributed(2)
def test_a_run_that_ends_early_gives_what_it_has(tmp_path):
    def failing(model, batch):
        if trainer.steps == 2 and rank() == 1:
            raise ValueError("a bad row")
        return toy.loss(model, batch)

    options = {"layout": "data", "shares": (1, 1)}
    with toy.trainer(**options) as trainer:
        trainer.trace(tmp_path / "replaced.json", steps=9, warmup=0)
        train(trainer, 1)
        trainer.trace(tmp_path / "closed.json", steps=9, warmup=0)
        train(trainer, 2)
    trainer = toy.trainer(loss=failing, **options)
    trainer.trace(tmp_path / "failed.json", steps=9)
    with pytest.raises((ValueError, oddfleet.Error), match="a bad row"), trainer:
        train(trainer, 5)
    with toy.trainer(**options) as trainer:
        trainer.trace(tmp_path / "parted.json", steps=9)
        train(trainer, 2)
        if rank() == 1:
            with pytest.raises(oddfleet.Error, match="called close"):
                train(trainer, 1)
    if rank() == 0:
        expected = {"replaced": [[1], [1]], "closed": [[2, 3]] * 2, "failed": [[2, 3]] * 2, "parted": [[2], [2, 3]]}
        traces = {name: read(tmp_path / f"{name}.json") for name in expected}
        assert {name: [steps(trace, 0), steps(trace, 1)] for name, trace in traces.items()} == expected
        assert events(traces["failed"], "pass", 1)[-1]["args"]["failed"]


def lose_rank_1(folder, frozen):
    tracing._PATIENCE_SECONDS = 0.1
    trainer = toy.trainer(layout="data", shares=(1, 1, 1))
    trainer.trace(folder / "run.json", steps=9)
    train(trainer, 3)
    if rank() == 1:
        time.sleep(100 * frozen)
        os._exit(1)
    with pytest.warns(UserWarning, match=f"rank {rank()} alone"), pytest.raises(ValueError, match="over"), trainer:
        raise ValueError("over")
    return steps(read(folder / ("rank2.run.json" if rank() else "run.json")), rank())


@pytest.mark.parametrize("frozen", [False, True])
def test_without_one_rank_the_others_each_write_their_own_part(tmp_path, frozen):
    first, _, last = outcomes(3, lose_rank_1, tmp_path, frozen, silent=[1])
    assert (first[:2], last[:2]) == ([2, 3], [2, 3])


@distributed(2)
def test_a_script_that_never_closes_its_trainer_still_gets_its_trace(tmp_path):
    trainer = toy.trainer(layout="data", shares=(1, 1))
    trainer.trace(tmp_path / "run.json", warmup=0)
    train(trainer, 1)
    atexit._run_exitfuncs()
    assert rank() or steps(read(tmp_path / "run.json"), 1) == [1]


def test_a_trace_that_cant_be_had_warns_and_training_goes_on(tmp_path):
    with toy.trainer() as trainer:
        trainer.trace(tmp_path / "gone" / "run.json", steps=1)
        (tmp_path / "gone").rmdir()
        (tmp_path / "gone").touch()
        with pytest.warns(UserWarning, match="could not be written"):
            train(trainer, 3)
        trainer.trace(tmp_path / "run.json", operators=True)
        train(trainer, 1)
        with pytest.warns(UserWarning, match="ended before its warm-up"):
            trainer.close()
    assert not (tmp_path / "run.json").exists()
    assert not torch.autograd._profiler_enabled()


@distributed(2)
def test_bad_input_is_refused_on_every_rank(tmp_path):
    trainer = toy.trainer(layout="data", shares=(1, 1))
    for file, options, message in [
        (tmp_path, {}, "is a folder"),
        (f"{__file__}/run.json", {}, "Can't write a trace"),
        (None, {}, "name of a file"),
        (tmp_path / "a", {"steps": 0}, "steps of a trace must be"),
        (tmp_path / "a", {"warmup": 1.5}, "warmup of a trace must be"),
        (tmp_path / "a", {"steps": 1 + rank()}, "steps is 2 on rank 1"),
    ]:
        with pytest.raises(oddfleet.Error, match=message):
            trainer.trace(file, **options)
    train(trainer, 1)


def test_transfers_that_queue_on_a_process_group_are_drawn_in_turn():
    process = Process(0, "rank 0", origin=10)
    process.add_spans(
        [
            Span("send", "transfer", 10, last, {"lane": process_group})
            for process_group, last in zip("aab", (13, 11, 12), strict=True)
        ]
    )
    drawn = [(e["args"]["lane"], e["ts"], end(e), e["args"]["queued_seconds"]) for e in process.events if "dur" in e]
    assert drawn == [("a", 0, 1e6, 0), ("b", 0, 2e6, 0), ("a", 1e6, 3e6, 1)]


def test_kernels_keep_their_links_to_their_own_ranks_operators():
    ids, link = {"External id": 5, "correlation": 9}, {"cat": "ac2g", "id": 9, "ts": 2}
    given = [
        {"ph": "X", "cat": "cuda_runtime", "pid": 400, "tid": 400, "ts": 1, "dur": 1, "args": ids},
        {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "ts": 2, "dur": 1, "args": ids | {"device": 0}},
        {"ph": "f", "pid": 0, "tid": 7, **link},
    ]
    seen = set()
    for pid in range(2):
        process = Process(pid, "a rank", origin=10)
        process.add_operators(Operators(given, 11, {}))
        launch, kernel, flow = (event for event in process.events if event["ph"] != "M")
        assert (kernel["ts"], kernel["pid"], kernel["args"]["device"]) == (1_000_002, pid, pid)
        assert launch["tid"] != kernel["tid"] == flow["tid"]
        assert launch["args"]["correlation"] == kernel["args"]["correlation"] == flow["id"]
        seen |= {flow["id"], kernel["tid"]}
    assert len(seen) == 4


def trace_on_gpus(path):
    def slow(model, batch):
        torch.cuda._sleep(100_000_000)  # The host queues this and goes on.
        return toy.loss(model, batch)

    with toy.trainer(loss=slow, layout="data", shares=(1,) * int(os.environ["WORLD_SIZE"])) as trainer:
        trainer.trace(path, steps=2, operators=True)
        train(trainer, 3)


@pytest.mark.parametrize("devices", [["cuda:0"], ["cuda:0", "cuda:0"], ["cuda:0", "cuda:1"]], ids=" ".join)
def test_on_a_gpu_a_pass_spans_its_kernels(tmp_path, devices):
    if torch.cuda.device_count() < len(set(devices)):
        pytest.skip("needs real kernels, for the profiler to see")
    on_ranks(len(devices), trace_on_gpus, tmp_path / "run.json", devices=devices)
    trace = json.loads((tmp_path / "run.json").read_text())
    for pid in range(len(devices)):
        sleeps = [event for event in events(trace, "kernel", pid) if "spin_kernel" in event["name"]]
        assert len(sleeps) == 2
        assert all(is_inside(event, events(trace, "pass", pid, "forward"), margin=5000) for event in sleeps)
        assert len(devices) == 1 or events(trace, "transfer", pid)
