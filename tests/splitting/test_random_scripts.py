"""Scripts that are drawn from parts, coupled or not. Each is exact, or is stopped before any wrong update."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oddfleet
from tests.ranks import on_ranks
from tests.splitting.scripts import ROWS, STEPS, Script, compared, mlp

INPUTS = [
    lambda x: x,
    lambda x: x * 2,
    lambda x: F.dropout(x, 1e-13),
    lambda x: 0.8 * x + 0.2 * x.roll(1, 0),
    lambda x: x - x.mean(0),
    lambda x: x + torch.arange(len(x))[:, None] / 10,
]
TERMS = [
    lambda out, y: F.cross_entropy(out, y.clamp(min=0)),
    lambda out, y: F.cross_entropy(out, y),
    lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 5.0, 0.2])),
    lambda out, y: F.cross_entropy(out, y, reduction="sum") / 9,
    lambda out, y: out.abs().sum() / len(y),
    lambda out, y: out[y >= 0].square().mean(),
    lambda out, y: (out[:, 0] * (y > 0)).sum() / ((y > 0).sum() + 1),
    lambda out, y: out.square().mean().log(),
    lambda out, y: (out @ out.T).logsumexp(1).mean(),
    lambda out, y: out.max(),
    lambda out, y: out.std(),
    lambda out, y: out[y == 1].sum() if (y == 1).any() else 0,
    lambda out, y: out[: len(y) // 2].mean(),
]
METRICS = [
    None,
    None,
    lambda out, y: (out.argmax(1) == y).double().mean(),
    lambda out, y: (y < 0).sum(),
    lambda out, y: (y == 2).sum() / (y > 0).sum().clamp(min=1),
    lambda out, y: out.min().item(),
]


def _padded(items):
    x = nn.utils.rnn.pad_sequence([x for x, _ in items], batch_first=True)
    return x, torch.tensor([y for _, y in items])


def _sorted(items):
    return _padded(sorted(items, key=lambda item: -len(item[0])))


def _centred(items):
    x, y = _padded(items)
    return x - x.mean(0), y


def _halve(script):
    for parameter in script.model.parameters():
        parameter.data *= 0.9


def _slow_down(script):
    script.optimizer.param_groups[0]["lr"] *= 0.5


HOOKS = [
    None,
    None,
    lambda script: script.model[0][0].weight.register_hook(lambda g: g / (g.norm() + 1)),
    lambda script: script.model[-1].bias.register_hook(lambda g: g.clamp(-0.01, 0.01)),
    lambda script: script.optimizer.register_step_pre_hook(lambda *_: _halve(script)),
]
EDITS = [None, None, _slow_down, _halve, lambda script: script.model[0].requires_grad_(False) and None]


def drawn(seed):
    """The second term, and any change to the inputs, begin at some step. The first batch is even and all labelled."""
    dice = random.Random(seed)
    first, second, change, metric = dice.choice(TERMS[:11]), *map(dice.choice, (TERMS, INPUTS, METRICS))
    begins = dice.randrange(STEPS + 1)
    now = [0]

    def loss(model, batch):
        x, y = batch[0].mean(1), batch[1]  # The padding counts.
        out = model(change(x) if now[0] >= begins else x)
        mean = first(out, y) + (0.3 * second(out, y) if now[0] >= begins // 2 else 0)
        return oddfleet.Loss(mean, metrics={"figure": metric(out.detach(), y)} if metric else None)

    def after(step, loop):
        now[0] = step + 1
        return edit and edit(script)

    items = []
    for place in range(ROWS * STEPS):
        is_plain = place < ROWS or place % ROWS == 0
        items.append(
            (torch.randn(2 if is_plain else dice.randint(1, 4), 6), dice.choice([0, 1, 2, -100][: 4 - is_plain]))
        )
    collate, hook, edit = map(dice.choice, ([_padded, _sorted, _centred], HOOKS, EDITS))
    if dice.random() < 0.4:
        items, collate = [collate(items[i : i + ROWS]) for i in range(0, len(items), ROWS)], None
    script = Script(mlp(), loss, items, collate, after=after)
    if dice.random() < 0.3:
        script.optimizer = torch.optim.Adam(script.model.parameters(), lr=0.01, eps=1e-4)
    if hook:
        hook(script)
    return script


def failures(seeds):
    found, refused = {}, 0
    for seed in seeds:
        dice = random.Random(-seed)
        layout = dice.choice(["data", "data", "data", "sharded", "sharded:keep=none", "pipeline"])
        shares = dice.choice([(1, 1, 1), (5, 2, 1), (0, 3, 1), (2, 1, 0)])
        verdict = compared(functools.partial(drawn, seed), layout, shares, microbatch_size=dice.choice([None, 1, 3]))
        refused += bool(verdict.refusal)
        if verdict.problem or (verdict.refusal and layout == "data"):
            found[seed] = layout, verdict
    return found, refused


MORE_SEEDS = [pytest.param(range(start, start + 28), marks=pytest.mark.thorough) for start in range(6, 230, 28)]


@pytest.mark.parametrize("seeds", [range(6), *MORE_SEEDS], ids=str)
def test_every_run_is_exact_or_stopped(seeds):
    for found, refused in on_ranks(3, failures, seeds):
        assert not found
        assert refused < len(seeds) / 2
