from tests.exactness.suite import Fleet, exactness_test

_FEW = "^(mlp|fewer.*|unequal.*|contrastive|batch norm|out of memory in forward|carried state|gpt2)/sgd"
_RECOMPUTED = "^(gpt2|batch norm|buffers that change|lora.*)/sgd"

test_a_fleet_gets_what_one_process_gets = exactness_test(
    {
        "1 rank": Fleet("data", 1, only=_FEW),
        "2 ranks, measured": Fleet("data", 2, only=_FEW),
        "2 ranks, changing": Fleet("data", 2, [(3, 1), (0, 1), (1, 2), (1, 0)], "sgd|mlp|sparse|fused"),
        "3 ranks, one idle": Fleet("data", 3, (3, 1, 0), "adamw|sparse"),
        "4 ranks, the main one idle": Fleet("data", 4, (0, 5, 1, 2), _FEW),
        "recomputed": Fleet("data:activations=recompute", 2, (3, 1), only=_RECOMPUTED),
        "a GPU": Fleet("data", ["cuda:0"]),
        "a GPU and a CPU": Fleet("data", ["cuda:0", "cpu"], (3, 1)),
        "a GPU and a CPU, offloaded": Fleet("data:activations=offload", ["cuda:0", "cpu"], (3, 1), only=_RECOMPUTED),
        "2 GPUs": Fleet("data", ["cuda:0", "cuda:1"], (1, 2)),
        "2 GPUs and a CPU": Fleet(
            "data", ["cuda:0", "cpu", "cuda:1"], [(3, 1, 1), (0, 1, 2), (1, 0, 0), (1, 2, 0)], "sgd|fused"
        ),
    }
)
