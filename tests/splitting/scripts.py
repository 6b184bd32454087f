"""A training script as a value, and running it in one plain process and on a fleet."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet
from tests import toy
from tests.exactness.suite import on_cpu

ROWS, STEPS = 8, 4


def mlp(inputs=6, outputs=3, width=12):
    sizes = [inputs, width, width, width]
    blocks = [nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*blocks, nn.Linear(width, outputs))


def labelled(rows=ROWS, steps=STEPS):
    return [(torch.randn(rows, 6), torch.randint(3, (rows,))) for _ in range(steps)]


def entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@dataclasses.dataclass
class Script:
    model: nn.Module
    loss: Callable | None = entropy
    batches: Any = dataclasses.field(default_factory=labelled)
    """Or the items of a dataset, if there is a `collate`."""
    collate: Callable | None = None
    optimizer: Any = None
    after: Callable = lambda step, loop: None
    """Between steps. What it returns is compared."""
    outside: tuple = ()
    """Tensors beside the model that must end alike."""
    options: dict = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-9

    def __post_init__(self):
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = self.optimizer or torch.optim.SGD(trained, lr=0.05, momentum=0.9)


class Plain:
    """Does in one process what a trainer does."""

    def __init__(self, script):
        self.script = script

    def _figures(self, batch):
        script = self.script
        answer = script.loss(script.model, batch) if script.loss else script.model(**batch).loss
        mean, _, metrics, _ = oddfleet.Loss(*answer) if isinstance(answer, tuple) else oddfleet.Loss(answer)
        return mean, {name: float(value) for name, value in (metrics or {}).items()}

    def step(self, batch):
        self.script.optimizer.zero_grad()
        self.script.model.zero_grad()
        mean, metrics = self._figures(batch)
        mean.backward()
        self.script.optimizer.step()
        return {"loss": mean.item(), **metrics}

    def evaluate(self, batch):
        mean, metrics = self.predict(batch, lambda _, batch: self._figures(batch))
        return {"loss": mean.item(), **metrics}

    def predict(self, batch, call):
        model = self.script.model.eval()
        with torch.no_grad():
            result = call(model, batch)
        model.train()
        return result


class OnFleet:
    def __init__(self, trainer):
        self.trainer = trainer
        self.predict = trainer.predict

    def step(self, batch):
        result = self.trainer.step(batch)
        return {"loss": result.loss, **result.metrics}

    def evaluate(self, batch):
        result = self.trainer.evaluate([batch])
        return {"loss": result.loss, **result.metrics}


def build(make):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    return make()


def _run(script, loop, batches, records):
    for step, batch in enumerate(batches):
        records.append(loop.step(batch))
        records[-1]["after"] = script.after(step, loop) or 0


def _outcome(script, records, state):
    return on_cpu({"steps": records, "state": dict(state), "outside": [x.detach() for x in script.outside]})


def in_one_process(make):
    script, records = build(make), []
    items = script.batches
    batches = [script.collate(items[i : i + ROWS]) for i in range(0, len(items), ROWS)] if script.collate else items
    _run(script, Plain(script), batches, records)
    return _outcome(script, records, script.model.state_dict())


@dataclasses.dataclass
class Verdict:
    problem: str = ""
    """How it differs from one process."""
    refusal: str = ""
    notices: tuple = ()


def compared(make, layout, shares, **options):
    """On one rank of a fleet. The steps before a refusal must be right too."""
    wanted = in_one_process(make)
    script, records, verdict = build(make), [], Verdict()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            options |= {"layout": layout, "shares": shares, **script.options}
            with oddfleet.Trainer(script.model, script.optimizer, script.loss, timeout=60, **options) as trainer:
                batches = script.batches
                if script.collate:
                    batches = trainer.batches(batches, ROWS, shuffle=False, collate=script.collate)
                _run(script, OnFleet(trainer), batches, records)
            got = _outcome(script, records, script.model.state_dict())
        except oddfleet.Error as error:
            verdict.refusal = str(error)
            got = [record["loss"] for record in records]
            wanted = [record["loss"] for record in wanted["steps"][: len(records)]]
    verdict.notices = tuple(str(each.message) for each in caught if each.category is UserWarning)
    try:
        toy.assert_close(got, wanted, script.tolerance)
    except (AssertionError, ValueError, TypeError) as error:
        verdict.problem = str(error)
    return verdict
