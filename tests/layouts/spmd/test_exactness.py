"""The table of jobs under programs of all kinds. Slow devices on free links make even tiny models worth splitting."""

import torch.nn.functional as F
from torch import nn

from oddfleet.nn import Routing
from tests import hf_models as hf
from tests import mixtures
from tests.exactness import table
from tests.exactness.suite import Fleet, exactness_test
from tests.exactness.table import Job


def _vgg():
    stages = [
        (nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        for before, after in [(3, 4), (4, 8)]
    ]
    head = nn.Flatten(), nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 3)
    return nn.Sequential(*stages[0], *stages[1], *head)


def _classified(model, batch):
    return F.cross_entropy(model(batch["pixel_values"]), batch["labels"])


def _balanced(model, batch):
    with Routing(model) as routing:
        mean, count = mixtures.plain_loss(model, batch)
    return mean + routing.loss, count


def _mixtral():
    model = mixtures.mixtral()
    model.set_experts_implementation("batched_mm")  # The default has no float64, and the loop can't be captured.
    return model


JOBS = table.JOBS | {
    "vgg": Job(_vgg, _classified, hf.images, optimizers=("sgd",)),
    "experts": Job(mixtures.Mixture, _balanced, mixtures.batch, optimizers=("adamw",)),
    "mixtral": Job(_mixtral, None, hf.text, optimizers=("sgd",), tolerance=2e-5),
}

FREE = "spmd:mbit=1e6,latency_ms=0,gflops="

test_a_fleet_gets_what_one_process_gets = exactness_test(
    {
        "2 ranks": Fleet(
            f"{FREE}0.002/0.001",
            2,
            only="sgd|mlp|sparse|branches|experts",
            without="t5|shift|regression|classifier|lora|by value|bucket|in microbatches|scheduler|nested",
        ),
        "2 ranks, measured": Fleet("spmd", 2, only="^(mlp|batch norm)/adamw"),
        "3 ranks, one idle, factors": Fleet(
            f"{FREE}0.001,factors=always,collectives=padded",
            3,
            (3, 1, 0),
            "^(mlp|microbatches|sparse.*|clipping by n.*)/s",
        ),
        "4 ranks, stored": Fleet(f"{FREE}0.001,stored=always", 4, (0, 5, 1, 2), "^(fewer.*|batch norm|llama.*)/adamw"),
        "2 replicas": Fleet(
            f"{FREE}0.001,replicas=2", 4, (3, 1, 1, 1), "^(fewer.*|batch norm|carried state|branches)/sgd"
        ),
        "1 rank": Fleet("spmd:activations=recompute", 1, only="^batch norm/sgd"),
        "a GPU and a CPU": Fleet(f"{FREE}0.002/0.001", ["cuda:0", "cpu"]),
        "a CPU and a GPU, measured": Fleet("spmd:activations=offload", ["cpu", "cuda:0"], only="gpt2|vgg|mlp"),
        "2 GPUs": Fleet(f"{FREE}0.002/0.001,collectives=padded", ["cuda:0", "cuda:1"]),
    },
    refused={
        "gradient penalty": ["takes a gradient itself", "data and sharded"],
        "buffers that change": ["changes the buffer", "data and sharded"],
    },
    jobs=JOBS,
    home=__name__,
)
