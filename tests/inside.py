"""The few ways in which tests reach into a trainer, for what its public interface doesn't show."""

import torch

from oddfleet.config.settings import parse_layout
from oddfleet.config.shares import normalise
from oddfleet.config.topology import Topology


def group(trainer):
    return trainer._group


def state(trainer):
    return trainer._state


def parallelism(trainer):
    return trainer._engine.parallelism


def reconfigure(trainer, layout=None, shares=None):
    with trainer._handover.call("reconfigure"):
        options = parse_layout(layout) if layout else parallelism(trainer).topology.layout
        trainer._engine.reconfigure(Topology.of(options, group(trainer).size, shares and normalise(shares)))


def is_a_trial():
    """In a loss: whether the trainer is only trying it, on a few samples."""
    return torch._C._len_torch_dispatch_stack() > 0
