"""The global random generators of torch, numpy and Python, borrowed and given back."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from oddfleet import accelerator


def derive_seed(*parts: object) -> int:
    """A seed that depends on plain values alone, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator_states(device: torch.device) -> dict[str, Any]:
    states = {"torch": torch.get_rng_state(), "numpy": numpy.random.get_state(), "python": random.getstate()}
    return states | accelerator.generator_state(device)


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    numpy.random.set_state(states["numpy"])
    random.setstate(states["python"])
    accelerator.set_generator_state(device, states)


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    numpy.random.seed(seed % 2**32)
    random.seed(seed)
    accelerator.seed_generator(device, seed)


@contextlib.contextmanager
def private_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside, and leave the user's generators as they were."""
    states = generator_states(device)
    try:
        seed_generators(seed, device)
        yield
    finally:
        restore_generators(states, device)


def drew_since(states: dict[str, Any], device: torch.device) -> bool:
    now = generator_states(device)
    same_tensors = all(torch.equal(now[name], states[name]) for name in ("torch", device.type) if name in now)
    same_numpy = all(numpy.array_equal(new, old) for new, old in zip(now["numpy"], states["numpy"], strict=True))
    return not (same_tensors and same_numpy and now["python"] == states["python"])
