import pytest
import torch
from torch import nn

import oddfleet
from oddfleet.config.settings import SYNCS, parse_sync
from tests.ranks import on_ranks

TEXTS = [
    *(options.name for options in SYNCS if options.name not in ("auto", "diloco", "sparseloco")),
    "powersgd:rank=4,iterations=2",
    "topk:chunk=256,bits=2",
    "gossip:topology=0-1/1-2",
    "diloco:every=2",
    "diloco:every=2,reducer=topk",
    "sparseloco:every=2,saving=10",
]
SCALARS_BYTES = 2500  # A step's messages on the lines, which the prediction leaves out.


def model():
    return nn.Sequential(nn.Linear(96, 160), nn.Linear(160, 3))


def mean_bytes():
    sent = {}
    for text in TEXTS:
        torch.manual_seed(0)
        net, batch = model(), torch.randn(6, 96)
        optimizer = torch.optim.SGD(net.parameters(), lr=1e-4)
        options = {"layout": "data", "sync": text, "shares": (1, 1, 1)}
        with oddfleet.Trainer(net, optimizer, lambda net, x: net(x).square().mean(), **options) as trainer:
            # The first step of some is exact.
            sent[text] = sum([trainer.step(batch).bytes_sent for _ in range(3)][1:]) / 2
    return sent


def test_the_predicted_bytes_are_those_that_a_run_sends():
    shapes, by_rank = [tuple(parameter.shape) for parameter in model().parameters()], on_ranks(3, mean_bytes)
    for text in TEXTS:
        predicted = parse_sync(text).traffic(shapes, 4, 3).bytes_sent
        assert predicted - 20 <= sum(sent[text] for sent in by_rank) / 3 <= predicted + SCALARS_BYTES, text


@pytest.mark.parametrize("text", TEXTS)
def test_one_replica_sends_nothing_and_odd_shapes_do_no_harm(text):
    options, shapes = parse_sync(text.replace("/1-2", "")), [(), (0,), (3, 0), (1, 9), (64, 8, 3, 3)]
    assert options.traffic(shapes, 2, 1)[:2] == (0, 0)
    assert 0 < options.traffic(shapes, 2, 2).bytes_sent <= 4 * 4618
    assert options.traffic([], 2, 2).bytes_sent == 0


def test_rounds_and_overlap_follow_the_method():
    def costs(text):
        return parse_sync(text).traffic([(512, 512), (512,)], 4, 2)[1:3]

    assert [costs(text) for text in ("exact", "powersgd", "globaltopk", "choco", "diloco", "diloco:delay=0")] == [
        *((1, True), (2, True), (1, False), (1, False), (0.4, True), (0.4, False))
    ]
