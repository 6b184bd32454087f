"""What a loop of one's own needs: several losses and optimizers, samplers, a plateau scheduler, figures."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

import oddfleet
from tests import toy
from tests.ranks import distributed, rank


def gan():
    torch.manual_seed(0)
    sizes = {"maker": (3, 4), "critic": (4, 1)}
    layers = {name: [nn.Linear(a, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, b)] for name, (a, b) in sizes.items()}
    model = nn.ModuleDict({name: nn.Sequential(*each) for name, each in layers.items()}).double()
    return model, [torch.optim.SGD(net.parameters(), lr=0.3, momentum=0.5) for net in (model.critic, model.maker)]


def critics_loss(model, batch):
    real, noise = batch
    return F.softplus(-model.critic(real)).mean() + F.softplus(model.critic(model.maker(noise).detach())).mean()


def makers_loss(model, batch):
    return F.softplus(-model.critic(model.maker(batch[1]))).mean()


@distributed(3)
def test_a_gan_with_batch_norm_in_both_networks_is_exact_across_a_resume(tmp_path):
    batches = [(x, x.flip(0)[:, :3].sin()) for x, _ in (toy.batch(step, rows) for step, rows in enumerate([12, 12, 5]))]
    reference, optimizers = gan()
    for batch in batches:
        for loss, optimizer in zip((critics_loss, makers_loss), optimizers, strict=True):
            optimizer.zero_grad()
            loss(reference, batch).backward()
            optimizer.step()

    for first, second in (("data", "sharded:ranks=0/1"), ("sharded", "data:ranks=1/2")):
        for layout, some in ((first, batches[:1]), (second, batches[1:])):
            model, optimizers = gan()
            with oddfleet.Trainer(
                model, optimizers, layout=layout, shares=(3, 1, 2) if layout == first else None
            ) as trainer:
                if layout == second:
                    trainer.load(tmp_path / first)
                for batch in some:
                    trainer.step(batch, loss=critics_loss, optimizer=optimizers[0])
                    trainer.step(batch, loss=makers_loss, optimizer=optimizers[1])
                trainer.save(tmp_path / layout.replace("/", ""))
        toy.assert_close(model.state_dict(), reference.state_dict())


def weighted(own_generator):
    return WeightedRandomSampler(torch.arange(1.0, 21), 14, generator=torch.Generator() if own_generator else None)


SAMPLERS = {
    "weighted": lambda: {"sampler": weighted(own_generator=True), "batch_size": 5},
    "by the global generator": lambda: {"sampler": weighted(own_generator=False), "batch_size": 5},
    "bucketed": lambda: {"batch_sampler": [[3, 1, 2], [19], [7, 7, 8, 9, 10, 0]]},
    "a batch sampler": lambda: {"batch_sampler": BatchSampler(weighted(own_generator=True), 4, drop_last=True)},
}


@distributed(2)
def test_samplers_give_a_data_loaders_order_and_resume(tmp_path):
    dataset = toy.dataset(20)
    for name, make in SAMPLERS.items():
        torch.manual_seed(rank())
        losses = []
        with toy.trainer(shares=(2, 1)) as trainer:
            batches = trainer.batches(dataset, epochs=3, **make())
            for batch in batches:
                losses.append(trainer.step(batch).loss)
                if trainer.steps == 4:
                    trainer.save(tmp_path / name)
        assert len(losses) == len(batches) == 9
        if name != "by the global generator":
            loader = DataLoader(dataset, **make())
            toy.assert_close(losses, toy.plain(toy.model(), [batch for _ in range(3) for batch in loader]))
        with toy.trainer(shares=(1, 3)) as resumed:
            resumed.load(tmp_path / name)
            batches = resumed.batches(dataset, epochs=3, workers=int(name == "weighted"), **make())
            toy.assert_close([resumed.step(batch).loss for batch in batches], losses[4:])


@distributed(2)
def test_an_evaluation_keeps_to_its_sampler_and_bad_ones_are_refused():
    dataset, trainer = toy.dataset(20), toy.trainer(shares=(1, 1))
    held_out = trainer.batches(dataset, 4, sampler=SubsetRandomSampler(range(13, 20)), drop_last=True)
    toy.assert_close(trainer.evaluate(held_out).loss, toy.loss(toy.model(), dataset[13:]).item())
    for message, arguments in {
        "Remove the DistributedSampler": {"sampler": DistributedSampler(dataset, 2, rank()), "batch_size": 4},
        "Leave sampler, batch_size and drop_last out": {"batch_sampler": [[0]], "batch_size": 4},
        "starts afresh": {"sampler": iter([0]), "batch_size": 4},
        "batch_size": {"sampler": [0]},
    }.items():
        with pytest.raises(oddfleet.Error, match=message):
            trainer.batches(dataset, **arguments)
    with pytest.raises(oddfleet.Error, match="another batch"):
        trainer.step(next(iter(trainer.batches(dataset, 2, sampler=[0, 1 + rank()]))))


@distributed(2)
def test_the_first_evaluation_after_an_update_steps_a_plateau_scheduler(tmp_path):
    def make():
        optimizer = toy.sgd(net := toy.model())
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)
        return oddfleet.Trainer(net, optimizer, toy.loss, layout="data", scheduler=scheduler), optimizer

    trainer, optimizer = make()
    start, rates = optimizer.param_groups[0]["lr"], []
    for step in range(5):
        trainer.step(toy.batch(step))
        if step == 2:
            trainer.save(tmp_path / "saved")
            trainer, optimizer = make()
            trainer.load(tmp_path / "saved")
        for _ in range(2):
            trainer.evaluate([toy.batch()])
        rates.append(optimizer.param_groups[0]["lr"] / start)
    assert rates == [1, 1, 0.5, 0.5, 0.25]


def test_ones_own_figures_reach_the_report(tmp_path):
    with toy.trainer(run_dir=tmp_path) as trainer:
        for step in range(3):
            trainer.step(toy.batch(step))
            trainer.log({"WER <dev>": 1 / (1 + step)})
    assert "WER &lt;dev&gt;, by step" in (tmp_path / "report.html").read_text()


@distributed(2)
def test_sums_that_add_up_keep_one_copy_of_their_gradients():
    def summed(model, batch):
        return (model(batch[0]) - batch[1]).square().sum() / 100

    net = toy.model()
    reference, batches = copy.deepcopy(net), [toy.batch(step) for step in range(4)]
    trainer = toy.trainer(net, summed, shares=(2, 1))
    for batch in batches:
        trainer.backward(batch)
    assert not trainer._engine.pending._put_aside
    trainer.update()
    toy.plain(reference, [None], lambda model, _: sum(summed(model, batch) for batch in batches))
    toy.assert_close(net.state_dict(), reference.state_dict())
