from tests.exactness.suite import Fleet, exactness_test
from tests.exactness.table import Job
from tests.layouts.sharded import models

_FEW = "^(microbatches|branches|batch norm|clipping by norm)/sgd"
_HARD = "^(fewer|micro|contrastive|branches|out of.*back|thaw|lora).*sgd"

test_a_fleet_gets_what_one_process_gets = exactness_test(
    {
        "1 rank": Fleet("sharded", 1, only="^(mlp|batch norm)/sgd"),
        "2 ranks, changing": Fleet(
            "sharded:keep=none,storage=1:3,unit=1",
            2,
            [(3, 1), (0, 1), (1, 2), (1, 0)],
            only="^mlp|sgd|sparse|fused",
            without="bert|causal|vit|bucket|nested|annealed|scheduler|unlabelled|in microbatches|by value|in forward",
        ),
        "3 ranks, one stores nothing and one computes nothing": Fleet(
            "sharded:keep=forward,prefetch=after,storage=0:1:2", 3, (3, 1, 0), only=f"{_HARD}|sparse|^mlp/adaf"
        ),
        "4 ranks in 2 replicas": Fleet("sharded:replicas=2,keep=all,prefetch=none", 4, (0, 5, 1, 2), only=_FEW),
        "recomputed": Fleet("sharded:activations=recompute,offload=true", 2, only="^(gpt2|buffers that change)/sgd"),
        "a GPU, offloaded": Fleet("sharded:keep=none,offload=true", ["cuda:0"]),
        "a GPU and a CPU": Fleet("sharded:keep=none,unit=1", ["cuda:0", "cpu"], (3, 1)),
        "a GPU twice": Fleet("sharded:storage=3:1", ["cuda:0", "cuda:0"], (1, 2), only="sgd"),
        "2 GPUs": Fleet("sharded:keep=forward", ["cuda:0", "cuda:1"], (1, 2)),
        "4 GPUs in 2 replicas": Fleet("sharded:replicas=2", [f"cuda:{n}" for n in range(4)], (0, 5, 1, 2), only=_FEW),
        "2 GPUs as replicas, offloaded": Fleet(
            "sharded:replicas=2,offload=true", ["cuda:0", "cuda:1"], (1, 2), only=_FEW
        ),
    }
)

_JOBS = {
    "blocks that some ranks skip": (models.Routed, models.routed_loss, models.routed_batch),
    "skipped blocks around a BatchNorm": (models.normed_routed, models.routed_loss, models.routed_batch),
    "an order that changes": (models.Stack, models.reordered_loss, models.reordered_batch),
    "weights used from outside": (models.Meddling, models.decayed_loss),
    "a gradient inside the loss": (models.Stack, models.inner_gradient_loss),
    "freezing inside the loss": (models.Stack, models.toggling_loss),
    "frozen weights in a checkpoint": (models.Checkpointed,),
}

test_weights_are_there_however_a_model_uses_them = exactness_test(
    {
        "none": Fleet("sharded:keep=none,prefetch=after", 3, (2, 1, 1)),
        "forward": Fleet("sharded:keep=forward,prefetch=none", 2, (3, 1), only="skip|outside|checkpoint"),
        "all": Fleet("sharded:keep=all", 2, (1, 2), only="skip|outside|freezing"),
        "a GPU and a CPU": Fleet("sharded:keep=none", ["cuda:0", "cpu"], (3, 1)),
    },
    jobs={name: Job(*parts, before_step=models.nothing, optimizers=("sgd",)) for name, parts in _JOBS.items()},
)
