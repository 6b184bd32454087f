"""Every layout, on every fleet, against one plain PyTorch process. A new layout is one more name in `LAYOUTS`."""

import functools
import math
import warnings

import pytest
import torch

import oddfleet
from oddfleet.spec.shares import normalise
from tests import toy
from tests.exactness.table import JOBS, OPTIMIZERS
from tests.ranks import attempt, on_ranks, rank, succeeded

LAYOUTS = ["data"]
STEPS = 4
# A list of shares is gone through step by step, as if the speeds had changed.
FLEETS = {
    "1 rank": (["cpu"], None),
    "2 ranks, measured": (["cpu"] * 2, None),
    "2 ranks, changing": (["cpu"] * 2, [(3, 1), (0, 1), (1, 2), (1, 0)]),
    "3 ranks, one idle": (["cpu"] * 3, (3, 1, 0)),
    "4 ranks, the main one idle": (["cpu"] * 4, (0, 5, 1, 2)),
    "a GPU": (["cuda:0"], None),
    "a GPU and a CPU": (["cuda:0", "cpu"], (3, 1)),
    "2 GPUs": (["cuda:0", "cuda:1"], (1, 2)),
}
CASES = [(name, optimizer) for name, job in JOBS.items() for optimizer in job.optimizers]


def build(job, optimizer):
    torch.manual_seed(0)
    model = job.model().double()
    optimizers = OPTIMIZERS[optimizer](model)
    return model, optimizers, job.scheduler and job.scheduler(optimizers[0])


def drive(job, model, optimizers, step):
    records, carry = [], None
    for index in range(STEPS):
        job.before_step(index, model, optimizers)
        records.append(step(index, (job.batch(index), carry) if job.carries else job.batch(index)))
        carry = records[-1]["carry"]
    return records


@functools.cache
def in_one_process(name, optimizer):
    job = JOBS[name]
    model, optimizers, scheduler = build(job, optimizer)
    trained = [p for each in optimizers for group in each.param_groups for p in group["params"]]

    def step(_, batch):
        model.zero_grad()
        before = toy.snapshot(model)
        answer = job.loss(model, batch) if job.loss else model(**batch).loss
        mean, _, metrics, carry = oddfleet.Loss(*answer) if isinstance(answer, tuple) else oddfleet.Loss(answer)
        mean.backward()
        norm = math.hypot(*(p.grad.to_dense().norm().item() for p in trained if p.grad is not None))
        if skipped := not math.isfinite(norm):
            model.load_state_dict(before)
        else:
            if "clip_norm" in job.options:
                torch.nn.utils.clip_grad_norm_(trained, job.options["clip_norm"])
            if "clip_value" in job.options:
                torch.nn.utils.clip_grad_value_(trained, job.options["clip_value"])
            for stepper in [*optimizers, *([scheduler] if scheduler else [])]:
                stepper.step()
        return {
            "loss": mean.item(),
            "grad_norm": norm,
            "skipped": skipped,
            "metrics": {key: value.item() for key, value in (metrics or {}).items()},
            "carry": carry and tuple(part.detach() for part in carry),
        }

    return {"steps": drive(job, model, optimizers, step), "state": model.state_dict()}


def with_oddfleet(layout, shares, name, optimizer):
    job = JOBS[name]
    model, optimizers, scheduler = build(job, optimizer)
    model.on_fleet = True
    changing = isinstance(shares, list)
    options = {"layout": layout, "shares": shares[0] if changing else shares, "scheduler": scheduler, **job.options}
    with oddfleet.Trainer(model, optimizers, job.loss, **options) as trainer, warnings.catch_warnings():
        warnings.filterwarnings("error", module="oddfleet|tests")

        def step(index, batch):
            if changing:
                trainer._planner.balance.shares = normalise(shares[index])
            result = trainer.step(batch)
            return {key: getattr(result, key) for key in ("loss", "grad_norm", "skipped", "metrics", "carry")}

        steps = drive(job, model, optimizers, step)
        state = trainer.state_dict()
    # A rank that doesn't compute must still end with the same model.
    return {"steps": steps, "state": state if rank() == 0 else model.state_dict()}


def all_cases(layout, shares):
    return {case: attempt(with_oddfleet, layout, shares, *case) for case in CASES}


def available(fleet):
    gpus = len(set(FLEETS[fleet][0]) - {"cpu"})
    return pytest.param(fleet, marks=pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU"))


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(scope="module", params=map(available, FLEETS))
def results(request, layout):
    devices, shares = FLEETS[request.param]
    return on_ranks(len(devices), all_cases, layout, shares, devices=devices)


@pytest.mark.parametrize(("name", "optimizer"), CASES)
def test_a_fleet_gets_what_one_process_gets(results, name, optimizer):
    for result in results:
        toy.assert_close(succeeded(result[name, optimizer]), in_one_process(name, optimizer), JOBS[name].tolerance)
