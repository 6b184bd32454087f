import shutil

import pytest
import safetensors
import torch
from torch import nn
from torch.optim import lr_scheduler

import oddfleet
from tests import hf_models as hf
from tests import toy
from tests.exactness import models
from tests.ranks import distributed, on_ranks, rank


class Counting(nn.Identity):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def _schedule(optimizer):
    warm, steps = lr_scheduler.LambdaLR(optimizer, lambda n: (n + 1) / 3), lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return lr_scheduler.SequentialLR(optimizer, [warm, steps], [2])


SETUPS = {
    "sgd": (lambda: toy.model(nn.BatchNorm1d(8)), toy.sgd),
    "adamw": (toy.model, lambda net: torch.optim.AdamW(net.parameters(), 0.01, eps=1e-4, amsgrad=True)),
    "nadam": (toy.model, lambda net: torch.optim.NAdam(net.parameters())),
    "adafactor": (toy.model, lambda net: torch.optim.Adafactor(net.parameters())),
    "fused": (
        lambda: models.convolutional().double(),
        lambda net: torch.optim.Adam(net.parameters(), eps=1e-4, fused=True),
    ),
    "dropout": (lambda: toy.model(nn.Dropout(0.5), nn.Linear(8, 6000), nn.Linear(6000, 8)), toy.sgd),
}


def train(setup, shares, folder=None, stop=None):
    """Eight steps. With `stop` it saves after so many; without, it resumes if there is a folder."""
    make_model, make_optimizer = SETUPS[setup]
    torch.manual_seed(0)
    net = make_model()
    optimizer = make_optimizer(net)
    options = {"layout": "data", "shares": shares, "scheduler": _schedule(optimizer), "ema": 0.8}
    trainer = oddfleet.Trainer(net, optimizer, toy.loss, **options)
    if folder and not stop:
        torch.manual_seed(99)
        trainer.load(folder / f"disk{rank()}")
    losses = []
    for batch in trainer.batches(toy.dataset(44), 12, epochs=2):
        losses.append((trainer.step(batch).loss, torch.rand(()).item()))
        if trainer.steps == stop:
            trainer.save(folder / f"disk{rank()}")
            return losses
    return losses, trainer.state_dict(), trainer.state_dict(weights="ema")


def each_setup(setups, shares, folder=None, stop=None):
    return [train(setup, shares, folder and folder / setup, stop) for setup in setups]


def assert_resumes(tmp_path, setups, shares, later_shares, tolerance):
    straight = on_ranks(len(shares), each_setup, setups, shares)[0]
    before = on_ranks(len(shares), each_setup, setups, shares, tmp_path, 3)[0]
    assert {path.name for path in tmp_path.glob("*/*")} == {f"disk{index}" for index in range(min(len(shares), 2))}
    after = on_ranks(len(later_shares), each_setup, setups, later_shares, tmp_path)[0]
    for expected, first, (rest, *states) in zip(straight, before, after, strict=True):
        toy.assert_close((first + rest, *states), expected, tolerance)


def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit_with_no_shared_disk(tmp_path):
    assert_resumes(tmp_path, list(SETUPS), (3, 1, 2), (3, 1, 2), 0)


@pytest.mark.thorough
@pytest.mark.parametrize(("shares", "later_shares"), [((3, 1), (1,)), ((1,), (0, 1, 2))])
def test_another_number_of_ranks_keeps_the_trajectory(tmp_path, shares, later_shares):
    assert_resumes(tmp_path, [setup for setup in SETUPS if setup != "dropout"], shares, later_shares, 1e-9)


def test_the_newest_copy_is_loaded_from_whichever_rank_has_it(tmp_path):
    trainer = toy.trainer()
    for disk in ("disk1", "disk2"):
        trainer.step(toy.batch())
        trainer.save(tmp_path / disk, extra=disk)
    assert on_ranks(3, _load_from_own_disk, tmp_path) == [("disk2", 2)] * 3


def _load_from_own_disk(folder):
    trainer = toy.trainer()
    return trainer.load(folder / f"disk{rank()}"), trainer.steps


@distributed(2)
def test_extra_module_state_and_the_loss_scale_return(tmp_path):
    def make():
        net = toy.model(Counting()).float()
        return net, toy.trainer(net, lambda m, b: m(b).float().mean() * 1e3, precision="fp16")

    net, trainer = make()
    trainer.save(tmp_path)  # Before any step.
    scales = [trainer.step(torch.ones(4, 4)).diagnostics["loss_scale"] for _ in range(3)]
    net[1].calls = 7
    trainer.save(tmp_path, {"best": float("inf"), "carry": (torch.arange(3), None), 5: [True]})
    net, trainer = make()
    extra = trainer.load(tmp_path)
    assert extra.pop("carry")[0].tolist() == [0, 1, 2]
    assert (extra, net[1].calls) == ({"best": float("inf"), 5: [True]}, 7)
    assert trainer.step(torch.ones(4, 4)).diagnostics["loss_scale"] == scales[-1] / 2 == 2**13


def test_groups_that_the_user_holds_still_steer_after_a_load(tmp_path):
    net = toy.model()
    optimizer = toy.sgd(net)
    (group,) = optimizer.param_groups
    trainer = oddfleet.Trainer(net, optimizer, toy.loss)
    trainer.save(tmp_path)
    trainer.load(tmp_path)
    group["lr"] = 0
    trainer.step(toy.batch())
    toy.assert_close(net.state_dict(), toy.model().state_dict(), 0)


@distributed(2)
def test_only_adapters_are_sent_and_updated_and_frozen_weights_are_written_once(tmp_path):
    def frozen_file(name):
        (path,) = (tmp_path / name).glob("frozen-*")
        return path.stat().st_ino

    def make():
        net = hf.lora(hf.gpt2())
        optimizer = torch.optim.AdamW(net.parameters())
        return net, optimizer, oddfleet.Trainer(net, optimizer, layout="data")

    net, optimizer, trainer = make()
    adapters = [p for p in net.parameters() if p.requires_grad]
    for name in "abb":
        assert trainer.step(hf.text(0)).bytes_sent < sum(p.nbytes for p in adapters) + 1500
        trainer.save(tmp_path / name)
    assert set(optimizer.state) == set(adapters)
    first = frozen_file("b")
    if trainer.is_main:
        assert frozen_file("a") == first
        shutil.rmtree(tmp_path / "a")

    other, _, resumed = make()
    resumed.load(tmp_path / "b")
    toy.assert_close(other.state_dict(), net.state_dict(), 0)
    resumed.save(tmp_path / "c")
    other.get_input_embeddings().weight.data += 1
    resumed.save(tmp_path / "d")
    assert frozen_file("c") == first != frozen_file("d")


def test_a_run_folder_is_continued_by_its_own_run_alone(tmp_path):
    first = toy.trainer(run_dir=tmp_path)
    for step in range(4):
        first.step(toy.batch(step))
        if step == 1:
            first.save(tmp_path / "checkpoint")
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_text(written := metrics.read_text() + '{"step": 5, "lo')

    second = toy.trainer(run_dir=tmp_path)
    with pytest.raises(oddfleet.Error, match="holds another run"):
        second.step(toy.batch())
    assert (metrics.read_text(), second.steps) == (written, 0)
    second.load(tmp_path / "checkpoint")
    second.step(toy.batch(2))
    assert [line[:40] for line in metrics.read_text().splitlines()] == [line[:40] for line in written.splitlines()[:3]]


class Wrapper(torch.optim.Optimizer):
    """Shares the groups of the optimizer inside it, and leaves that one's state out of its own, as SAM's do."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


class Sharing(Wrapper):
    def __init__(self, inner):
        super().__init__(inner)
        self.state = inner.state


class Delegating(Sharing):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state


class Lookahead(Wrapper):
    """With a state dict of its own form, keyed by the parameters themselves."""

    def step(self):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.data.copy_(slow.lerp_(parameter.detach(), 0.5))

    def state_dict(self):
        return {"slow": dict(self.state), "fast": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.state.update(state["slow"])
        self.inner.load_state_dict(state["fast"])


@distributed(2)
def test_an_optimizer_that_wraps_another_resumes_exactly_and_still_follows_its_scheduler(tmp_path):
    def start(wrap, inner):
        optimizer = wrap(inner(net := toy.model()))
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        return toy.trainer(net, optimizer=lambda _: optimizer, scheduler=scheduler, shares=(2, 1))

    for wrap in (Wrapper, Sharing, Delegating, Lookahead, lambda inner: Delegating(Lookahead(inner))):
        for inner in (toy.sgd, lambda net: torch.optim.Adam(net.parameters(), 0.1)):
            with start(wrap, inner) as first, start(wrap, inner) as second:
                for step in range(2):
                    first.step(toy.batch(step))
                first.save(tmp_path, overwrite=True)
                second.load(tmp_path)
                expected, got = ([each.step(toy.batch(step)).loss for step in range(4)] for each in (first, second))
                assert got == expected, wrap


def test_loading_reads_each_files_header_once_however_many_tensors_it_has(tmp_path, monkeypatch):
    trainer = toy.trainer(toy.model(*(nn.Linear(8, 8) for _ in range(20))))
    trainer.step(toy.batch())
    trainer.save(tmp_path)
    opened, safe_open = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *arguments: opened.append(1) or safe_open(*arguments))
    trainer.load(tmp_path)
    assert len(opened) == 1
