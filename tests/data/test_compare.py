import socket

import numpy
import torch

from tests import toy
from tests.ranks import assert_refused, attempt, distributed, rank


class Rows:
    def __init__(self, make):
        self._make = make

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self._make(index)


@distributed(2)
def test_data_is_compared_but_for_rounding_paths_and_chance():
    socket.gethostname = lambda: f"host{rank()}"
    trainer, own, pixels = toy.trainer(), numpy.random.default_rng(rank()), torch.randint(1, 250, (40, 300))
    for other in (
        Rows(lambda row: torch.tensor([row + (rank() and row > 30), 10**6])),
        Rows(lambda row: pixels[row].roll(rank()).byte()),
        torch.utils.data.TensorDataset(*toy.batch(rank())),
    ):
        assert_refused([attempt(trainer.batches, other, 4)], "is another on rank 1 (host1) than on rank 0 (host0)")
    for same in (
        Rows(lambda row: (pixels[row] + rank() * (pixels[0] % 3 - 1)).byte()),
        Rows(lambda row: {"x": pixels[row] * (1 + 1e-6 * rank()) + torch.rand(300), "path": f"/{rank()}"}),
        Rows(lambda _: torch.tensor(own.normal(size=3))),
    ):
        assert len(trainer.batches(same, 4)) == 10
