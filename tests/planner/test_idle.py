import pytest
import torch
from torch import nn

import oddfleet
from tests import inside, toy
from tests.exactness.suite import Fleet, exactness_test
from tests.ranks import distributed, rank

_FEW = "^(mlp|fewer.*|contrastive|batch norm|out of memory in forward|carried state|buffers that change|.*nan.*)/sgd"

test_idle_ranks_get_what_one_process_gets = exactness_test(
    {
        "one at work": Fleet("data:ranks=1", 2, only=f"{_FEW}|mlp/adamw"),
        "two at work": Fleet("data:ranks=0/2", 3, (1, 0, 3), only=_FEW),
        "a pipeline": Fleet("pipeline:ranks=1/2", 3, only="^(mlp|carried state)/sgd"),
        "sharded replicas": Fleet("sharded:replicas=2,ranks=0/2/3/4", 5, only="^(mlp|.*clip.*)/sgd"),
        "a GPU beside an idle CPU": Fleet("data:ranks=1", ["cpu", "cuda:0"], only=_FEW),
    }
)


def normed():
    return toy.model(nn.BatchNorm1d(8))


@distributed(3)
def test_every_call_works_with_an_idle_main_rank(tmp_path):
    for layout in ("data:ranks=2", "sharded:ranks=1/2"):
        net = normed()
        with toy.trainer(net, layout=layout, ema=0.5) as trainer, toy.trainer(normed(), layout="data", ema=0.5) as twin:
            for ours, theirs in zip(*(each.batches(toy.dataset(30), 12) for each in (trainer, twin)), strict=True):
                result = trainer.step(ours)
                toy.assert_close(result.loss, twin.step(theirs).loss)
            assert trainer.plan.shares[0] == 0
            if rank() == 0:
                assert result.bytes_sent < 2000
                assert not inside.state(trainer).sharded_state.shards
                with pytest.raises(oddfleet.Error, match="layout='data'"):
                    net(toy.batch()[0])
            for weights in (None, "ema"):
                toy.assert_close(*(each.evaluate([toy.batch()], weights=weights).loss for each in (trainer, twin)))
                toy.assert_close(*(each.state_dict(weights=weights) for each in (trainer, twin)))
            toy.assert_close(*(each.predict(toy.batch()[0]) for each in (trainer, twin)))
            toy.assert_close(*(each.state_dict(weights="local") for each in (trainer, twin)))

            trainer.save(tmp_path / layout[:4])
            twin.step(toy.batch())
            for resumed_layout in ("data", "data:ranks=1"):
                with toy.trainer(normed(), layout=resumed_layout, ema=0.5) as resumed:
                    resumed.load(tmp_path / layout[:4])
                    resumed.step(toy.batch())
                    toy.assert_close(resumed.state_dict(weights="ema"), twin.state_dict(weights="ema"))


@distributed(2)
def test_a_meta_model_is_filled_for_the_ranks_at_work():
    def meta(layout):
        with torch.device("meta"):
            net = toy.model()
        return toy.trainer(net, layout=layout)

    with meta("data:ranks=1") as one, meta("data") as both:
        toy.assert_close(one.step(toy.batch()).loss, both.step(toy.batch()).loss)


@distributed(2)
def test_mistakes_are_refused_on_every_rank():
    for options, words in [
        ({"layout": "data:ranks=0/2"}, "ranks 0 to 1"),
        ({"layout": "data:ranks=0/0"}, "each once"),
        ({"layout": "data:ranks=0", "shares": (1, 1)}, "outside ranks=0"),
        ({"layout": "data:ranks=0", "sync": "diloco"}, "share of 0"),
    ]:
        with pytest.raises(oddfleet.Error, match=words):
            toy.trainer(**options)
    with toy.trainer(layout="data:ranks=0") as trainer, pytest.raises(oddfleet.Error, match="another batch"):
        trainer.step(toy.batch(rank()))
