"""Any layout, on any fleet, against one plain PyTorch process. A layout's tests inherit the whole table of jobs."""

import dataclasses
import functools
import math
import re
import warnings
from importlib import import_module

import pytest
import torch

import oddfleet
from oddfleet.data.trees import map_leaves
from tests import inside, toy
from tests.exactness.table import JOBS, OPTIMIZERS
from tests.ranks import assert_refused, attempt, needs_gpus, on_ranks, rank, succeeded

STEPS = 4
CASES_AT_ONCE = 30  # In one set of ranks, which has one time limit for them all.
ON_GPUS_AT_ONCE = 12  # The stand-in takes many times as long as a CPU.


@dataclasses.dataclass(frozen=True, eq=False)
class Fleet:
    layout: str
    devices: int | list
    """A number of CPUs, or each rank's device."""
    shares: tuple | list | None = None
    """A list is gone through step by step, as if the speeds had changed."""
    only: str = ""
    """A regular expression for the cases to run, which are named as in "mlp/sgd". Default: all."""
    without: str | None = None
    """And one for those to leave out."""


def exactness_test(fleets, *, refused=None, jobs=JOBS, home="tests.exactness.table", quick=None):
    """A test of each case on each fleet. `refused` maps expressions for cases to the words of their errors.

    Jobs hold lambdas, so those among the `JOBS` of the module `home` travel by name. Others must be picklable.
    `quick` names the fleet that `make test` runs a part of. Default: the one with the most cases.
    """

    widest = max(fleets.values(), key=lambda fleet: isinstance(fleet.devices, int) * len(cases(fleet, jobs)))

    widest = fleets[quick] if quick else widest
    quick_cases = [case for case in cases(widest, jobs) if case[1] == "sgd" or case[0] == "mlp"][::3]

    def is_quick(fleet, case):
        """Each fleet costs a set of ranks. So only the one with the most cases is quick, and only every third case."""
        return fleet == widest and case in quick_cases

    def run_with(fleet, case):
        alike = [other for other in cases(fleet, jobs) if is_quick(fleet, other) == is_quick(fleet, case)]
        at_once = CASES_AT_ONCE if isinstance(fleet.devices, int) else ON_GPUS_AT_ONCE
        start = alike.index(case) // at_once * at_once
        return tuple(alike[start : start + at_once])

    @functools.cache
    def results(fleet, some):
        named = import_module(home).JOBS
        chosen = {case: None if jobs[case[0]] is named.get(case[0]) else jobs[case[0]] for case in some}
        try:
            return on_ranks(len(devices(fleet)), all_cases, fleet, chosen, home, devices=devices(fleet))
        except BaseException as error:  # Or each of the fleet's cases would start it again.
            return error

    @pytest.mark.parametrize(
        ("fleet", "case"),
        [
            pytest.param(fleet, case, id=f"{name}-{'/'.join(case)}", marks=marks(name, fleet, is_quick(fleet, case)))
            for name, fleet in fleets.items()
            for case in cases(fleet, jobs)
        ],
    )
    def test(fleet, case):
        if isinstance(outcome := results(fleet, run_with(fleet, case)), BaseException):
            raise outcome
        got, job = [result[case] for result in outcome], jobs[case[0]]
        if words := [words for pattern, words in (refused or {}).items() if re.search(pattern, "/".join(case))]:
            assert_refused(got, *words[0])
            return
        for result in got:
            toy.assert_close(succeeded(result), in_one_process(job, case[1]), job.tolerance)

    return test


def cases(fleet, jobs):
    every = {f"{name}/{optimizer}": (name, optimizer) for name, job in jobs.items() for optimizer in job.optimizers}
    return [
        case
        for name, case in every.items()
        if re.search(fleet.only, name) and not (fleet.without and re.search(fleet.without, name))
    ]


def devices(fleet):
    return ["cpu"] * fleet.devices if isinstance(fleet.devices, int) else fleet.devices


def marks(name, fleet, quick):
    group = pytest.mark.xdist_group(f"{fleet.layout} on {name}".replace("]", ""))
    return [needs_gpus(devices(fleet)), group, *[pytest.mark.thorough] * (not quick)]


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
def in_one_process(job, optimizer):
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


def with_oddfleet(fleet, job, optimizer):
    model, optimizers, scheduler = build(job, optimizer)
    model.on_fleet = True
    changing = isinstance(fleet.shares, list)
    shares = fleet.shares[0] if changing else fleet.shares
    options = {"layout": fleet.layout, "shares": shares, "scheduler": scheduler, **job.options}
    with oddfleet.Trainer(model, optimizers, job.loss, **options) as trainer, warnings.catch_warnings():
        warnings.filterwarnings("error", module="oddfleet|tests")
        if fleet.layout.startswith(("pipeline", "spmd")):
            warnings.filterwarnings("ignore", "The batch is not split, since (BatchNorm|all_rows)")
        warnings.filterwarnings("ignore", "Sparse invariant checks")  # torch 2.11 says so even to those who opt out.

        def step(index, batch):
            if changing:
                inside.reconfigure(trainer, shares=fleet.shares[index])
            result = trainer.step(batch)
            return {key: getattr(result, key) for key in ("loss", "grad_norm", "skipped", "metrics", "carry")}

        steps = drive(job, model, optimizers, step)
        state = trainer.state_dict()
    # A rank that doesn't compute, or held only a part, must still end with the same model.
    return on_cpu({"steps": steps, "state": state if rank() == 0 else model.state_dict()})


def on_cpu(tree):
    return map_leaves(lambda _, leaf: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf, tree)


def all_cases(fleet, chosen, home):
    named = import_module(home).JOBS
    return {case: attempt(with_oddfleet, fleet, job or named[case[0]], case[1]) for case, job in chosen.items()}
