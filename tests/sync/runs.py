"""Short runs under any sync, and a table with small settings for each."""

import torch
from torch import nn

from oddfleet.comm.collectives import all_gather
from tests import inside, toy

REDUCERS = [
    "half:dtype=bf16",
    "powersgd:rank=2",
    "powersgd:rank=1,iterations=2,warm_start=false,momentum=0.5,momentum_kind=nesterov,weight_decay=0.01,exact_steps=1",
    "halfrank:rank=2",
    "randomrank:rank=3",
    "svd:rank=2",
    "atomo:rank=2",
    "topk:fraction=0.2",
    "topk:fraction=0.25,chunk=16,bits=2,error_decay=0.9",
    "globaltopk:fraction=0.2",
    "randomk:fraction=0.5,error_feedback=true",
    "randomblock:fraction=0.5",
    "sign",
    "signnorm:error_feedback=true",
    "signum",
    "qsgd:levels=7,chunk=16",
    "natural",
    "intsgd:bits=8,overflow=clip",
    "intsgd:bits=32,overflow=rescale,error_feedback=true",
    "hintquant:bits=8",
]
GOSSIP = [
    "gossip:gamma=1",
    "powergossip:rank=2,iterations=1,gamma=1",
    "powergossip:rank=1,iterations=2,gamma=1",
    "choco:gamma=0.5,compressor=signnorm",
    "choco:gamma=0.5,compressor=topk,fraction=0.5",
    "deepsqueeze:gamma=0.5,compressor=qsgd,levels=32767",
    "moniqua:gamma=1,bound=2,bits=16",
]
DILOCO = [
    "diloco:every=3,fragments=1,delay=0,outer_momentum=0.5",
    "diloco:every=4,fragments=2,delay=2,outer_momentum=0.5",
    "diloco:every=4,fragments=2,delay=2,reducer=powersgd,rank=2",
    "diloco:every=2,fragments=1,delay=2,reducer=intsgd",
    "sparseloco:saving=30",
    "sparseloco:saving=20,every=2,fragments=2",
]


def model(*middle, seed=0):
    torch.manual_seed(seed + 100)
    return toy.model(nn.Tanh(), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8), *middle, seed=seed)


def adam(net):
    return torch.optim.Adam(net.parameters(), lr=0.01, eps=1e-4)


def bare_sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.1)


def fitting(sync, optimizer):
    """Signs are refused beside most optimizers."""
    if sync.partition(":")[0] not in ("sign", "signum"):
        return optimizer
    return lambda net: torch.optim.SGD(net.parameters(), lr=0.01)


def train(trainer, steps, batch=toy.batch):
    return [trainer.step(batch(step)) for step in (range(steps) if isinstance(steps, int) else steps)]


def step_apart(nets, optimizers, rows, batch):
    """In plain PyTorch, each replica on its own rows. One with none doesn't step."""
    for net, optimizer, own in zip(nets, optimizers, rows, strict=True):
        if own.stop > own.start:
            optimizer.zero_grad()
            toy.loss(net, [part[own] for part in batch]).backward()
            optimizer.step()


def flat(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def of_all_ranks(trainer, tensor):
    with inside.group(trainer).call("a test"):
        return torch.stack(all_gather(inside.group(trainer), "a tensor", tensor))


def assert_equal(actual, expected):
    toy.assert_close(actual, expected, tolerance=0)
