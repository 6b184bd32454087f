import random

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import oddfleet
from oddfleet.data.loading import shuffled_index, shuffled_stream
from tests import inside, toy
from tests.ranks import assert_refused, distributed, on_ranks, outcomes, rank


class Augmented:
    def __init__(self, size=23):
        self.size, self.fetched = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.fetched.append(index)
        return {"row": [float(index), torch.rand(()).item(), random.random(), numpy.random.rand()]}


class Stream:
    def __iter__(self):
        return (Augmented()[index] for index in range(23))


def make_trainer(**options):
    def loss(model, batch):
        return oddfleet.Loss(model(batch["row"]).mean(), carry=batch["row"])

    return toy.trainer(nn.Linear(4, 1), loss, **options)


def rows_seen(dataset, shares=None, workers=(0,), seed=0, stop=None, folder=None, size=5):
    """The global batches, by way of the carry. With `stop` it saves after so many, and without it resumes."""
    trainer = make_trainer(shares=shares)
    batches = trainer.batches(dataset, size, epochs=2, seed=seed, workers=workers[rank() % len(workers)])
    if folder and not stop:
        trainer.load(folder)
    seen = []
    for batch in batches:
        seen += [(batches.epoch, *row) for row in trainer.step(batch).carry.tolist()]
        if shares:
            inside.reconfigure(trainer, shares=numpy.roll(shares, trainer.steps).tolist())
        if trainer.steps == stop:
            trainer.save(folder)
            break
    return seen


@pytest.mark.parametrize("dataset", [Augmented(), Stream()])
def test_order_and_augmentation_depend_on_the_seed_and_not_on_the_fleet(dataset):
    alone = rows_seen(dataset)
    epochs = [[index for epoch, index, *_ in alone if epoch == number] for number in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(23))
    assert epochs[0] != epochs[1]
    assert len({draw for row in alone for draw in row[2:]}) == 3 * 46
    assert rows_seen(dataset, seed=1) != alone
    assert on_ranks(3, rows_seen, dataset, (3, 1, 0), (1, 0, 2)) == [alone] * 3


def stopped_anywhere(dataset, folder):
    workers = {3: 1, 5: 1, 7: 0, 10: 0}  # Those of the first two are ahead by then, within an epoch and beyond it.
    return {stop: rows_seen(dataset, (1, 2), (count,), 0, stop, folder / str(stop)) for stop, count in workers.items()}


@pytest.mark.filterwarnings("ignore:The checkpoint had come to the end")
@pytest.mark.parametrize("dataset", [Augmented(), Stream()])
def test_resuming_anywhere_repeats_and_loses_no_row_whatever_the_batch_size(tmp_path, dataset):
    whole = rows_seen(dataset)
    for stop, before in on_ranks(2, stopped_anywhere, dataset, tmp_path)[0].items():
        assert before + rows_seen(dataset, folder=tmp_path / str(stop), size=4) == whole


@distributed(2)
def test_each_rank_loads_only_its_rows_and_the_users_generator_is_untouched():
    dataset, trainer = Augmented(16), make_trainer(shares=(3, 1))
    state = torch.get_rng_state()
    for batch in trainer.batches(dataset, 8, shuffle=False):
        trainer.step(batch)
    # Of the first batch, the check may fetch a few more.
    assert [row for row in dataset.fetched if row >= 8] == [[8, 9, 10, 11, 12, 13], [14, 15]][rank()]
    assert torch.equal(torch.get_rng_state(), state)


@distributed(2)
def test_a_global_tensor_may_ride_along_with_loaded_rows():
    def loss(model, batch):
        rows, indices = batch
        assert torch.equal(rows["row"][:, 0], indices)
        return model(rows["row"]).mean()

    trainer = toy.trainer(nn.Linear(4, 1), loss, shares=(1, 2), microbatch_size=2)
    (batch,) = trainer.batches(Augmented(9), 9, shuffle=False)
    assert not trainer.step((batch, torch.arange(9.0))).skipped


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [10, 10, 3]), (True, [10, 10])])
def test_the_length_counts_the_batches_of_all_epochs(drop_last, sizes):
    batches = make_trainer().batches(Augmented(), 10, epochs=2, drop_last=drop_last)
    assert len(batches) == 2 * len(sizes)
    assert [len(batch) for batch in batches] == [len(batch) for batch in batches] == 2 * sizes


def test_hugging_face_datasets_work_as_they_are():
    import datasets

    table = datasets.Dataset.from_dict({"row": [[float(index)] * 4 for index in range(7)]})
    for dataset in (table, table.with_format("torch"), table.to_iterable_dataset()):
        assert sorted(row[1] for row in rows_seen(dataset)) == sorted(2 * list(range(7)))


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "has 0 rows"),
        (Augmented(3), {"drop_last": True}, "too few for one batch"),
        (Augmented(), {"epochs": 0}, "epochs must be"),
        (Augmented(), {"workers": -1}, "workers must be"),
        ({"train": []}, {}, "Pass one split"),
        (torch.utils.data.DataLoader([1]), {}, "not a DataLoader"),
        (iter([1]), {"epochs": 2}, "lasts for one epoch"),
        ([{"row": [1.0]}, {"row": [1.0, 2.0]}], {}, "Pass collate="),
    ],
)
def test_mistakes_are_named(dataset, options, message):
    with pytest.raises(oddfleet.Error, match=message):
        list(make_trainer().batches(dataset, 5, **options))


class Broken(Augmented):
    def __getitem__(self, index):
        return super().__getitem__(index) if rank() == 0 else {}["unreadable"]


def unequal_datasets():
    make_trainer().batches(Augmented(20 + rank()), 5)


def test_a_row_that_one_rank_cant_load_or_another_dataset_ends_all():
    assert_refused(outcomes(2, rows_seen, Broken())[:1], "Rank 1", "KeyError: 'unreadable'")
    assert_refused(outcomes(2, unequal_datasets), "the dataset is 21 rows")


@given(st.integers(1, 300), st.integers(0, 2**50))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(shuffled_index(position, size, seed) for position in range(size)) == list(range(size))


def test_the_order_never_changes_since_checkpoints_depend_on_it():
    assert [shuffled_index(position, 10, 0) for position in range(10)] == [5, 2, 7, 8, 3, 9, 1, 6, 0, 4]
    mixed = list(shuffled_stream(range(2500), 0))
    assert sorted(mixed) == list(range(2500)) != mixed
