import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.comm.packing import bits_for, pack, unpack


@given(st.data(), st.integers(1, 40))
def test_integers_come_back_from_as_few_bytes_as_hold_them(data, bits):
    codes = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=1, max_size=20))
    packed = pack(torch.tensor(codes), bits)
    assert (packed.dtype, packed.numel()) == (torch.uint8, math.ceil(len(codes) * bits / 8))
    assert unpack(packed, bits, len(codes)).tolist() == codes


@given(st.integers(3, 2**40))
def test_no_bit_is_spare(values):
    assert 2 ** (bits_for(values) - 1) < values <= 2 ** bits_for(values)
