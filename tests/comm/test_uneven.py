"""Each uneven collective against slicing and adding in one process, forward and backward."""

import itertools

import torch

from oddfleet.comm.connect import connect
from oddfleet.comm.transfer import Cut, Uneven
from tests.ranks import distributed

SHAPE = (4, 8, 3)
CUTS = [Cut(0, 1, (3, 1, 0)), Cut(1, 2, (0, 1, 3)), Cut(2, 1, (1, 1, 1))]


def drawn(seed, dtype):
    """A whole tensor for each rank, which all ranks know."""
    return list(torch.randn(3, *SHAPE, generator=torch.Generator().manual_seed(seed), dtype=dtype))


def check(collective, x, y, dy, dx):
    x = x.clone().requires_grad_()
    result = collective(x)
    torch.testing.assert_close(result, y)
    result.mul_(1).backward(dy)  # A result may be written to.
    torch.testing.assert_close(x.grad, dx)


@distributed(3)
def test_each_collective_has_its_adjoint_for_a_backward_pass():
    with connect(60, None) as group, group.call("a test"):
        uneven, me = Uneven(group), group.rank
        for dtype in (torch.float64, torch.complex128):
            xs, dys = drawn(0, dtype), drawn(1, dtype)
            check(uneven.all_reduce, xs[me], sum(xs), dys[me], sum(dys))
            check(uneven.sum_gradient, xs[0], xs[0], dys[me], sum(dys))
            for cut, padded in itertools.product(CUTS, (False, True)):
                mine, summed = cut.take(xs[0], me), cut.take(sum(dys), me)
                check(lambda x, c=cut, p=padded: uneven.all_gather(x, c, p), mine, xs[0], dys[me], summed)
                check(lambda x, c=cut, p=padded: uneven.reduce_scatter(x, c, p), dys[me], summed, mine, xs[0])
            for old, new in itertools.permutations(CUTS, 2):
                parts = old.take(xs[0], me), new.take(xs[0], me), new.take(dys[0], me), old.take(dys[0], me)
                check(lambda x, old=old, new=new: uneven.all_to_all(x, old, new), *parts)


@distributed(3)
def test_any_dtype_travels_and_only_padding_sends_more_than_the_shards():
    with connect(60, None) as group, group.call("a test"):
        cut, me = CUTS[0], group.rank
        for dtype, widen, padded in itertools.product([torch.bool, torch.int64, torch.bfloat16], *[(False, True)] * 2):
            whole, before = drawn(0, torch.float32)[0].relu().mul(4).to(dtype), group.bytes_sent
            assert torch.equal(Uneven(group, widen).all_gather(cut.take(whole, me), cut, padded), whole)
            wider = 2 if widen and dtype == torch.bfloat16 else 1
            assert group.bytes_sent - before == 2 * wider * cut.take(whole, 0 if padded else me).nbytes
            assert torch.equal(Uneven(group, widen).all_reduce(cut.pad(cut.take(whole, me), me)), whole)
