from tests.exactness.suite import Fleet, exactness_test

_TRANSFORMERS = "gpt2|llama|lora|causal|bert|t5|vit"
_FEW = "^(mlp|microbatches|branches|batch norm|carried state|gpt2|lora.*|complex.*|clipping by norm)/sgd"

test_a_fleet_gets_what_one_process_gets = exactness_test(
    {
        "1 rank": Fleet("sharded", 1, only="^(mlp|batch norm)/sgd"),
        "2 ranks, changing": Fleet("sharded:keep=none,storage=1:3,unit=1", 2, [(3, 1), (0, 1), (1, 2), (1, 0)]),
        "3 ranks, one stores nothing and one computes nothing": Fleet(
            "sharded:keep=forward,prefetch=after,storage=0:1:2", 3, (3, 1, 0), only="sgd|sparse"
        ),
        "4 ranks in 2 replicas": Fleet("sharded:replicas=2,prefetch=none", 4, (0, 5, 1, 2), only=_FEW),
        "recomputed": Fleet("sharded:keep=none,prefetch=after,activations=recompute,offload=true", 2, only=_FEW),
        "a GPU, offloaded": Fleet("sharded:keep=none,offload=true", ["cuda:0"]),
        "a GPU and a CPU": Fleet("sharded:keep=none,unit=1", ["cuda:0", "cpu"], (3, 1)),
        "a GPU twice": Fleet("sharded:storage=3:1", ["cuda:0", "cuda:0"], (1, 2), only="sgd"),
        "2 GPUs": Fleet("sharded:keep=forward", ["cuda:0", "cuda:1"], (1, 2)),
    }
)
