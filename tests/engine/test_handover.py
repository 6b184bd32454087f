"""What a script may do with its model and its optimizer between the trainer's calls."""

import copy
import gc
import subprocess
import sys
import textwrap
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import oddfleet
from oddfleet.config.settings import parse_layout
from oddfleet.layouts.sharded.layout import ShardedLayout
from tests import toy
from tests.ranks import distributed, rank

SPLIT = ["sharded", "pipeline", "spmd:stored=always", "data:ranks=1"]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)


@torch.no_grad()
def prune(model):
    for parameter in model.parameters():
        parameter.mul_(parameter.abs() > 0.1)


def in_one_process(between, steps=4):
    model = toy.model()
    optimizer, seen = adam(model), []
    for step in range(steps):
        optimizer.zero_grad()
        toy.loss(model, toy.batch(step)).backward()
        optimizer.step()
        seen.append(between(model, optimizer))
    return model, seen


TOUCHES = {
    "prune": lambda model, optimizer: prune(model),
    "assign": lambda model, optimizer: setattr(model[2].bias, "data", torch.ones(2).double()),
    "through the optimizer": lambda model, optimizer: [
        p.data.mul_(0.9).sum() for p in optimizer.param_groups[0]["params"]
    ],
    "call": lambda model, optimizer: model(toy.batch()[0]).detach(),
    "state": lambda model, optimizer: toy.snapshot(model),
    "copy": lambda model, optimizer: copy.deepcopy(model).state_dict(),
    "load": lambda model, optimizer: model.load_state_dict(toy.model(seed=1).state_dict()) and None,
    "gradients": lambda model, optimizer: [p.grad.norm() for p in model.parameters()],
    "optimizer's state dict": lambda model, optimizer: copy.deepcopy(optimizer.state_dict()["state"]),
    "optimizer's state": lambda model, optimizer: [optimizer.state[p]["exp_avg"].clone() for p in model.parameters()],
}


@distributed(2)
def test_a_placeholder_is_never_read_or_written():
    for layout in SPLIT[:3]:
        for name in TOUCHES.keys() - {"assign", "through the optimizer", "optimizer's state"}:
            model = toy.model()
            optimizer = adam(model)
            with oddfleet.Trainer(model, optimizer, toy.loss, layout=layout) as trainer:
                trainer.step(toy.batch())
                assert sum(p.numel() for p in model.parameters()) == 58
                with pytest.raises(oddfleet.Error, match=r"trainer\.gathered\(\)"):
                    TOUCHES[name](model, optimizer)
                model.zero_grad()


@distributed(2)
def test_inside_gathered_the_model_is_ordinary_and_changes_are_kept():
    def everything(model, optimizer):
        return [touch(model, optimizer) for name, touch in TOUCHES.items() if name != "load"]

    reference, wanted = in_one_process(everything)
    for layout in ["data", *SPLIT]:
        model, seen = toy.model(), []
        optimizer = adam(model)
        with oddfleet.Trainer(model, optimizer, toy.loss, layout=layout) as trainer:
            for step in range(4):
                trainer.step(toy.batch(step))
                with trainer.gathered():
                    seen.append(everything(model, optimizer))
                assert trainer.plan.layout == layout.partition(":")[0]
        toy.assert_close(seen, wanted)
        toy.assert_close(model.state_dict(), reference.state_dict())


@distributed(2)
def test_gathered_keeps_the_main_ranks_changes_and_takes_no_step():
    model = toy.model()
    with toy.trainer(model, layout="sharded") as trainer:
        with trainer.gathered():
            if trainer.is_main:
                prune(model)
            with pytest.raises(oddfleet.Error, match=r"inside trainer\.gathered"):
                trainer.step(toy.batch())
        prune(reference := toy.model())
        toy.assert_close([trainer.step(toy.batch()).loss], toy.plain(reference, [toy.batch()]))


@distributed(4)
def test_gathered_keeps_the_state_of_a_lossy_sync():
    def losses(gathers):
        options = {"layout": "pipeline:replicas=2", "shares": (1, 1, 1, 1), "sync": "topk:fraction=0.2"}
        with toy.trainer(**options) as trainer:
            for step in range(4):
                yield trainer.step(toy.batch(step)).loss
                if gathers:
                    with trainer.gathered():
                        pass

    toy.assert_close(list(losses(True)), list(losses(False)))


def choosing(layout):
    """As if the timings had made `auto` take it."""
    choice = parse_layout(layout), None
    choose = mock.patch("oddfleet.engine.measured_search.LayoutSearch.choose", return_value=choice)
    return mock.patch("oddfleet.engine.planning.Planner._is_slight", return_value=False), choose


@distributed(2)
def test_under_auto_a_touch_means_the_same_whatever_the_timings_chose():
    warnings.filterwarnings("ignore", "The script uses the model")
    for layout in ["sharded", "pipeline", "data:ranks=0", "data:ranks=1"]:
        for name, touch in TOUCHES.items():
            reference, wanted = in_one_process(touch, 3)
            model, seen = toy.model(), []
            optimizer = adam(model)
            slight, choice = choosing(layout)
            with slight, choice, oddfleet.Trainer(model, optimizer, toy.loss) as trainer:
                for step in range(3):
                    trainer.step(toy.batch(step))
                    assert step or trainer.plan.layout == layout.partition(":")[0]
                    seen.append(touch(model, optimizer))
            toy.assert_close({(layout, name): seen}, {(layout, name): wanted})
            toy.assert_close(model.state_dict(), reference.state_dict())


@distributed(2)
def test_under_auto_an_untouched_model_keeps_its_plan_and_the_main_rank_may_read_it_alone():
    reference, _ = in_one_process(lambda *_: None)
    for layout in ["pipeline", "data:ranks=0", "data:ranks=1"]:
        model = toy.model()
        optimizer = adam(model)
        slight, choice = choosing(layout)
        with slight, choice, oddfleet.Trainer(model, optimizer, toy.loss) as trainer:
            for step in range(4):
                optimizer.zero_grad()
                model.zero_grad()
                trainer.step(toy.batch(step))
            assert f"{trainer.plan.layout}:{trainer.plan.options}".startswith(layout)
            if trainer.is_main:
                with pytest.warns(UserWarning, match=r"trainer\.gathered"):
                    toy.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.thorough
def test_under_auto_the_main_rank_may_save_after_the_others_have_finished(tmp_path):
    script = f"""
        import torch, oddfleet
        from tests import toy
        from tests.engine.test_handover import adam, choosing
        for patch in choosing("pipeline"):
            patch.start()
        optimizer = adam(model := toy.model())
        trainer = oddfleet.Trainer(model, optimizer, toy.loss)
        for step in range(4):
            trainer.step(toy.batch(step))
        assert trainer.plan.layout == "pipeline"
        if trainer.is_main:
            torch.save(optimizer.state_dict()["state"], {str(tmp_path / "state.pt")!r})
    """
    (tmp_path / "train.py").write_text(f"import sys; sys.path.insert(0, '.')\n{textwrap.dedent(script)}")
    command = [sys.executable, "-m", "oddfleet", "run", "--devices", "cpu,cpu", tmp_path / "train.py"]
    subprocess.run(command, check=True, timeout=120)
    _, wanted = in_one_process(TOUCHES["optimizer's state dict"])
    toy.assert_close(torch.load(tmp_path / "state.pt"), wanted[-1])


@distributed(2)
def test_between_backward_and_update_a_gradient_is_not_to_be_had():
    model = toy.model()
    with toy.trainer(model, shares=(1, 1)) as trainer:
        trainer.backward(toy.batch())
        with pytest.raises(oddfleet.Error, match="clip_norm"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert not trainer.update().skipped
        assert all(p.grad.isfinite().all() for p in model.parameters())
        trainer.backward(toy.batch())
        model.zero_grad()
        with pytest.raises(oddfleet.Error, match="cleared"):
            trainer.backward(toy.batch())


@distributed(2)
def test_a_gradient_hook_runs_once_a_step_and_dry_runs_leave_no_trace():
    model, calls = toy.model(), []
    model[0].weight.register_hook(calls.append)
    model[1].history = []
    model[1].register_forward_hook(lambda module, inputs, output: module.history.append(len(output)))
    with toy.trainer(model, shares=(2, 1), microbatch_size=4) as trainer:
        trainer.backward(toy.batch(0))
        trainer.step(toy.batch(1))
    assert len(calls) == 1
    assert model[1].history == [4] * (4, 2)[rank()]


@distributed(2)
def test_a_tensor_that_its_weight_has_left_behind_is_never_read_out_of_date():
    reference, _ = in_one_process(lambda *_: None, 1)
    for layout in ["data", *SPLIT]:
        model = toy.model()
        state, copies, refused = model.state_dict(), toy.snapshot(model), []
        with oddfleet.Trainer(model, adam(model), toy.loss, layout=layout) as trainer:
            toy.assert_close(state, copies)
            trainer.step(toy.batch(0))
            for name, tensor in state.items():
                try:
                    toy.assert_close([tensor + 0], [reference.state_dict()[name]])
                except oddfleet.Error as error:
                    refused.append(name in str(error) and "take a clone" in str(error))
        toy.assert_close(copies, toy.model().state_dict())
        assert all(refused), layout
        if layout in ("data", "sharded"):
            assert len(refused) == (len(state) if layout == "sharded" else 0)
        if layout == "pipeline":  # The other stage's.
            assert 0 < len(refused) < len(state)


@distributed(2)
def test_the_split_check_leaves_no_tensors_to_the_garbage_collector():
    activations = []

    def loss(model, batch):
        outputs = model(batch[0])
        activations.append(weakref.ref(outputs))
        return (outputs - batch[1]).square().mean()

    def prepare(layout, driver):
        assert activations
        assert not any(each() is not None for each in activations)
        return real(layout, driver)

    real = ShardedLayout.prepare
    gc.disable()
    with mock.patch.object(ShardedLayout, "prepare", prepare), toy.trainer(None, loss, layout="sharded") as trainer:
        trainer.step(toy.batch())
    gc.enable()
