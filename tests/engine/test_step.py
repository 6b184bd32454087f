import gc
import json
import math
import os
import random
import warnings

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import oddfleet
from tests import inside, toy
from tests.ranks import distributed, on_ranks, rank


@distributed(3)
def test_ranks_start_from_the_main_ranks_weights():
    net = toy.model(nn.BatchNorm1d(8), seed=rank() // 2)
    net[1].running_mean += rank()
    toy.trainer(net)
    toy.assert_close(net.state_dict(), toy.model(nn.BatchNorm1d(8)).state_dict(), 0)


@distributed(2)
def test_weights_that_are_alike_already_are_not_sent():
    trainer = toy.trainer(nn.Linear(1000, 1000))
    assert inside.group(trainer).bytes_sent < 2000


@distributed(2)
def test_a_step_sends_its_gradient_once_and_frozen_weights_never():
    net = toy.model(nn.Linear(8, 5000), nn.Linear(5000, 8))
    net[1].requires_grad_(False)
    trainer = toy.trainer(net)
    trained_bytes = sum(p.nbytes for p in net.parameters() if p.requires_grad)
    for step in range(2):
        assert trained_bytes <= trainer.step(toy.batch(step)).bytes_sent < trained_bytes + 2000


@distributed(2)
def test_buckets_travel_while_backward_still_runs():
    sent = []

    def loss(model, batch):
        batch[0].requires_grad_().register_hook(lambda _: sent.append(inside.group(trainer).bytes_sent))
        return toy.loss(model, batch)

    net = toy.model(*(nn.Linear(8, 8) for _ in range(4)))
    trainer = toy.trainer(net, loss, sync="exact:bucket_mb=0.0005", shares=(1, 1))
    trainer.step(toy.batch())
    before = inside.group(trainer).bytes_sent
    trainer.step(toy.batch())
    assert sent[-1] - before > 0.6 * sum(p.nbytes for p in net.parameters())


def _shuffled_epochs():
    def noisy(model, batch):
        return toy.loss(model, batch) + 0 * (random.random() + numpy.random.rand())

    trainer = toy.trainer(toy.model(nn.Dropout(0.5)), noisy, shares=(3, 1, 0), microbatch_size=2)
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(toy.dataset(30), 8, shuffle=True):
            trainer.step(batch)
    drawn = torch.rand(()).item(), random.random(), numpy.random.rand()
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    for _ in range(3):
        list(torch.utils.data.DataLoader(toy.dataset(30), 8, shuffle=True))
    return drawn == (torch.rand(()).item(), random.random(), numpy.random.rand())


def test_the_users_generators_are_left_alone_so_a_shuffling_loader_stays_alike():
    assert on_ranks(3, _shuffled_epochs) == [True] * 3


def _draws():
    def loss(model, batch):
        return oddfleet.Loss(toy.loss(model, batch), carry=torch.rand(len(batch[0]), dtype=torch.float64))

    trainer = toy.trainer(loss=loss, shares=(1, 1))
    return [x for _ in range(3) for x in trainer.step(toy.batch()).carry.tolist()]


def test_random_layers_draw_other_numbers_on_each_rank_and_step_and_the_same_in_each_run():
    first, second = on_ranks(2, _draws)
    assert len(set(first + second)) == 3 * 12
    assert on_ranks(2, _draws) == [first, second]


@distributed(2)
def test_a_skipped_step_changes_nothing():
    net = toy.model(nn.BatchNorm1d(8))
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    trainer = toy.trainer(net, lambda m, b: toy.loss(m, b) * b[2].mean(), lambda _: optimizer, scheduler=scheduler)
    trainer.step((*toy.batch(), torch.ones(12)))
    before = toy.snapshot(net)
    result = trainer.step((*toy.batch(), torch.tensor([1] * 11 + [math.inf])))
    assert result.skipped
    assert (trainer.steps, scheduler.last_epoch, optimizer.state[net[0].bias]["step"]) == (1, 1, 1)
    toy.assert_close(net.state_dict(), before, 0)


@distributed(2)
def test_a_batch_with_no_labelled_term_is_skipped():
    trainer = toy.trainer(loss=lambda model, batch: (model(batch[0]).sum() * 0 / 0, 0))
    result = trainer.step(toy.batch())
    assert result.skipped
    assert math.isnan(result.loss)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@distributed(2)
def test_autocast_follows_one_process_in_float32(precision, dtype):
    def loss(model, batch):
        output = model(batch[0])
        assert output.dtype == dtype
        return (output.float() - batch[1]).square().mean() * 1e-2, 1000 * len(output)

    net, reference = (toy.model(nn.BatchNorm1d(8)).float() for _ in range(2))
    batches = [tuple(part.float() for part in toy.batch(step)) for step in range(5)]
    trainer = toy.trainer(net, loss, precision=precision, shares=(2, 1))
    losses = [trainer.step(batch).loss for batch in batches]
    assert trainer.steps == 5
    assert losses == pytest.approx(toy.plain(reference, batches, lambda m, b: toy.loss(m, b) * 1e-2), rel=2e-2)
    toy.assert_close(net.state_dict(), reference.state_dict(), 1e-2)


@distributed(2)
def test_the_loss_scale_falls_until_the_gradient_fits():
    trainer = toy.trainer(toy.model().float(), lambda m, b: m(b).float().square().mean() * 100, precision="fp16")
    results = [trainer.step(toy.batch()[0].float()) for _ in range(10)]
    skipped = next(index for index, result in enumerate(results) if not result.skipped)
    assert skipped > 0
    assert [r.diagnostics["loss_scale"] for r in results[: skipped + 1]] == [
        2.0 ** (16 - i) for i in range(skipped + 1)
    ]


def _warnings_of(loss, net=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = toy.trainer(net, loss, **options)
        for _ in range(2):
            trainer.step(toy.batch())
    return [str(warning.message) for warning in caught]


def _summed(model, batch):
    return (model(batch[0]) - batch[1]).square().sum()


def _uncounted(model, batch):
    return (model(batch[0]) - batch[1])[batch[0][:, :2] > -0.5].square().mean()


def _coupled(model, batch):
    return model(batch[0]).var(0).sum()


@pytest.mark.parametrize("loss", [_summed, _uncounted, _coupled])
def test_a_loss_that_is_no_plain_mean_needs_no_warning_also_with_dropout(loss):
    assert on_ranks(2, _warnings_of, loss, toy.model(nn.Dropout(0.5))) == [[], []]


def test_a_random_loss_gets_no_warning():
    assert _warnings_of(lambda m, b: toy.loss(m, b) * torch.rand(()), microbatch_size=6) == []


@distributed(2)
def test_trainers_can_share_a_process_and_the_users_own_process_group():
    dist.init_process_group("gloo")
    critic, maker = toy.model(), nn.Linear(4, 4).double()
    critic_trainer = toy.trainer(critic, shares=(1, 2))
    maker_trainer = toy.trainer(maker, lambda m, b: toy.loss(critic, (m(b[0]), b[1])), shares=(2, 1))
    references = toy.model(), nn.Linear(4, 4).double()
    references[1].load_state_dict(maker.state_dict())
    critic_trainer.step(toy.batch())
    dist.barrier()
    maker_trainer.step(toy.batch())
    toy.plain(references[0], [toy.batch()])
    toy.plain(references[1], [toy.batch()], lambda m, b: toy.loss(references[0], (m(b[0]), b[1])))
    toy.assert_close([critic.state_dict(), maker.state_dict()], [net.state_dict() for net in references])


@distributed(2)
def test_a_trainer_goes_on_after_an_error_that_all_ranks_caught():
    net, reference = toy.model(nn.BatchNorm1d(8)), toy.model(nn.BatchNorm1d(8))
    trainer = toy.trainer(net, sync="exact:bucket_mb=0.00001")
    for step in range(3):
        with pytest.raises(oddfleet.Error, match="another batch"):
            trainer.step(toy.batch(rank()))
        trainer.step(toy.batch(step))
    toy.plain(reference, map(toy.batch, range(3)))
    toy.assert_close(net.state_dict(), reference.state_dict())


@distributed(2)
def test_a_loss_may_edit_its_batch_in_place():
    batch = toy.batch()
    result = toy.trainer(loss=lambda m, b: toy.loss(m, (b[0].mul_(2), b[1]))).step(batch)
    assert result.loss == pytest.approx(toy.loss(toy.model(), (2 * batch[0], batch[1])).item(), abs=1e-12)


@distributed(2)
def test_a_plan_prints_as_a_table_and_can_be_passed_back():
    trainer = toy.trainer(shares=(3, 0))
    assert trainer.plan.predicted_seconds is None
    trainer.step(toy.batch())
    plan = trainer.plan
    assert (plan.layout, plan.shares, plan.predicted_seconds > 0) == ("data", (1, 0), True)
    assert [line.split()[-1] for line in str(plan).splitlines()[1:]] == ["share", "100.0%", "idle"]
    assert toy.trainer(layout=plan).plan.shares == (1, 0)


@pytest.mark.thorough
@distributed(2)
def test_memory_does_not_grow_over_a_thousand_steps():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # torch's own log of the last 2,000 collectives, 4 MB when full.
    trainer = toy.trainer(toy.model(nn.Linear(8, 500), nn.Linear(500, 8)), shares=(1, 1))

    def use_after(steps):
        for step in range(steps):
            trainer.step(toy.batch(step))
        gc.collect()
        return numpy.array([psutil.Process().memory_info().rss / 1e6, len(gc.get_objects())])

    before = use_after(100)
    megabytes, objects = use_after(1000) - before
    assert megabytes < 10  # A leak of one gradient a step would be 70.
    assert objects < 100


@distributed(2)
def test_a_run_folder_has_the_fleet_the_plan_and_a_line_a_step(tmp_path):
    trainer = toy.trainer(run_dir=tmp_path / str(rank()), shares=(2, 1))
    losses = [trainer.step(toy.batch(step)).loss for step in range(3)]
    evaluation = trainer.evaluate([toy.batch()])
    if rank():
        assert not (tmp_path / "1").exists()
        return
    lines = [json.loads(line) for line in (tmp_path / "0/metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["loss"], line["rows"]) for line in lines] == [
        (i + 1, losses[i], [8, 4]) for i in range(3)
    ]
    assert lines[-1]["eval_loss"] == evaluation.loss
    fleet, plan = (json.loads((tmp_path / "0" / name).read_text()) for name in ("fleet.json", "plan.json"))
    assert [(link["source"], link["target"]) for link in fleet["links"]] == [(0, 1), (1, 0)]
    assert (plan["version"], plan["layout"], fleet["version"]) == (1, "data", 1)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_pythons_collector_rests_during_the_passes_and_is_then_as_it_was(was_enabled):
    seen = []

    def loss(model, batch):
        seen.append(gc.isenabled())
        return toy.loss(model, batch)

    (gc.enable if was_enabled else gc.disable)()
    try:
        with toy.trainer(loss=loss) as trainer:
            trainer.step(toy.batch())
            assert (seen[-1], gc.isenabled()) == (False, was_enabled)
            with pytest.raises(RuntimeError):
                trainer.step(tuple(part[..., :1] for part in toy.batch()))
            assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
