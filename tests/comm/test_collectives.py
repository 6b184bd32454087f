import random

import torch
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.comm.collectives import all_gather, best_bucket_bytes, make_buckets, send, summed
from oddfleet.comm.connect import connect
from oddfleet.config.fleet import Collective
from tests.ranks import distributed

DTYPES = [torch.float64, torch.bfloat16, torch.int8, torch.bool, torch.complex64]


def values(rank, rows, dtype):
    return ((torch.arange(rows * 3).view(3, rows) + rank) % 5).to(dtype).T


@distributed(3)
def test_tensors_of_any_size_and_dtype_travel():
    draw = random.Random(0)
    with connect() as group, group.call("a test"):
        for _ in range(40):
            dtype, rows = draw.choice(DTYPES), [draw.choice([0, 1, 7, 20_000]) for _ in range(3)]
            parts = all_gather(group, "parts", values(group.rank, rows[group.rank], dtype))
            assert all(torch.equal(part, values(rank, rows[rank], dtype)) for rank, part in enumerate(parts))

            source, targets = draw.randrange(3), draw.sample(range(3), draw.randint(0, 3))
            tensor = values(group.rank, rows[0], dtype) if group.rank in (source, *targets) else None
            send(group, tensor, source, targets)
            assert tensor is None or torch.equal(tensor, values(source, rows[0], dtype))

            total = summed(group, "a sum", values(group.rank, rows[1], torch.float64))
            assert torch.equal(total, sum(values(rank, rows[1], torch.float64) for rank in range(3)))


@distributed(2)
def test_messages_larger_than_a_sockets_buffer_cross():
    with connect() as group, group.call("a test"):
        assert [len(text) for text in group.exchange("text", "x" * (5_000_000 + group.rank))] == [5_000_000, 5_000_001]


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(DTYPES[:2]), st.booleans())), st.integers(1, 200))
def test_buckets_hold_each_tensor_once_in_its_own_layout(shapes, bucket_bytes):
    tensors = {key: torch.ones(2, n, dtype=dtype) for key, (n, dtype, _) in enumerate(shapes)}
    tensors = {key: tensor.T if shapes[key][2] else tensor for key, tensor in tensors.items()}
    buckets = make_buckets(tensors, bucket_bytes)
    assert sorted(key for bucket in buckets for key in bucket.views) == list(tensors)
    for bucket in buckets:
        for key, view in bucket.views.items():
            assert (view.dtype, view.is_contiguous()) == (tensors[key].dtype, tensors[key].is_contiguous())
            view += tensors[key]
        assert (bucket.flat == 1).all()


def test_a_slow_link_gets_small_buckets_and_a_distant_one_large():
    fast, slow, distant = (
        best_bucket_bytes(10**8, Collective("", *link)) for link in [(1e-3, 1e9), (1e-3, 1e7), (0.1, 1e9)]
    )
    assert slow < fast < distant
