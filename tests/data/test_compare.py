import os
import socket

import numpy
import pytest
import torch

import oddfleet
from oddfleet.config.errors import MismatchError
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


class Windows:
    """As a user's own class holds a corpus."""

    def __init__(self, tokens):
        self.tokens = tokens

    def __len__(self):
        return len(self.tokens) // 100

    def __getitem__(self, index):
        return self.tokens[100 * index : 100 * (index + 1)].long()


class Stream:
    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        return iter(self._rows)


def corpus(changed):
    tokens = torch.randint(256, (100_000,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    tokens[41_300:42_104] += changed
    return tokens


def table(tokens):
    import datasets

    return datasets.Dataset.from_dict({"x": tokens.view(-1, 100).tolist()})


KINDS = {
    "bytes": lambda tokens: tokens.view(-1, 100),
    "floats": lambda tokens: torch.utils.data.TensorDataset(tokens.view(-1, 100).double().sin()),
    "an array": lambda tokens: tokens.view(-1, 100).long().numpy(),
    "a list": lambda tokens: tokens.view(-1, 100).tolist(),
    "texts": lambda tokens: [str(row) for row in tokens.view(-1, 100).tolist()],
    "a table": table,
    "a class": Windows,
}


def any_rows_trainer():
    return toy.trainer(
        loss=lambda model, _: toy.loss(model, toy.batch()), shares=[1] * int(os.getenv("WORLD_SIZE", "1"))
    )


def counting(rows):
    return torch.zeros(len(rows))


@distributed(3)
def test_the_rank_whose_data_differs_in_a_few_rows_is_named():
    trainer = any_rows_trainer()
    for name, kind in KINDS.items():
        trainer.batches(kind(corpus(0)), 4)
        with pytest.raises(MismatchError, match=r"Row 41\d .* on rank 2") as mismatch:
            trainer.batches(kind(corpus(int(rank() == 2))), 4)
        assert mismatch.value.ranks == (2,), name


@distributed(2)
def test_ranks_that_iterate_over_other_rows_are_stopped_before_the_step():
    for rows, message in (
        (torch.arange(8.0) + rank(), "yields other rows on rank 1"),
        (torch.tensor([0, 1, 2, 3, 4, 5, 6, 7 + rank()]), "passed another batch"),
    ):
        trainer = any_rows_trainer()
        with pytest.raises(oddfleet.Error, match=message):
            [trainer.step(batch) for batch in trainer.batches(Stream(rows), 4, shuffle=False)]
        assert trainer.steps == (not rows.is_floating_point())


def step_once(trainer, dataset, **options):
    collate = counting if isinstance(dataset, list) else None
    trainer.step(next(iter(trainer.batches(dataset, 500, shuffle=False, collate=collate, **options))))


@pytest.mark.parametrize("kind", [*KINDS.values(), lambda tokens: Stream(tokens.view(-1, 100).long())])
def test_a_resume_on_changed_data_is_refused_until_another_seed_starts_it_anew(tmp_path, kind):
    step_once(first := any_rows_trainer(), kind(corpus(0)))
    first.save(tmp_path)
    for _ in range(2):  # The identity outlasts a save that comes before any batch.
        (second := any_rows_trainer()).load(tmp_path)
        second.save(tmp_path)
    with pytest.raises(oddfleet.Error, match="belongs to other data"):
        step_once(second, kind(corpus(1)))
    step_once(second, kind(corpus(1)), seed=1)
    step_once(second, kind(corpus(0)))


def test_a_resume_on_data_of_another_length_warns_and_one_on_random_data_does_not(tmp_path):
    own = numpy.random.default_rng(0)
    random_rows = Rows(lambda _: torch.tensor(own.normal(size=3)))
    step_once(trainer := any_rows_trainer(), random_rows, epochs=2)
    trainer.save(tmp_path)
    trainer.load(tmp_path)
    with pytest.warns(UserWarning, match="a dataset of 40 rows, and this one has 41 rows"):
        step_once(trainer, torch.zeros(41))
    step_once(trainer, random_rows, epochs=2)


def test_a_resume_goes_on_with_rare_augmentation_from_a_generator_of_its_own(tmp_path):
    def rows(seed):
        own = numpy.random.default_rng(seed)
        return Rows(lambda index: torch.tensor([index, own.random() < 0.03]))

    step_once(trainer := any_rows_trainer(), rows(0), epochs=2)
    trainer.save(tmp_path)
    for seed in range(1, 6):
        trainer.load(tmp_path)
        step_once(trainer, rows(seed), epochs=2)
        assert trainer.steps == 2


def test_a_resume_goes_on_with_a_transform_that_the_run_changes_as_it_goes(tmp_path):
    trainer = any_rows_trainer()
    growing = Rows(lambda index: torch.full([1 + trainer.steps], index))
    for batch in trainer.batches(growing, 20, epochs=1):
        trainer.step(batch)
        trainer.save(tmp_path)
    (trainer := any_rows_trainer()).load(tmp_path)
    for batch in trainer.batches(growing, 20, epochs=2):
        trainer.step(batch)
    assert trainer.steps == 4
