"""The table of jobs under programs of all kinds. Slow devices on free links make even tiny models worth splitting."""

from tests.exactness.suite import Fleet, exactness_test

FREE = "mbit=1e6,latency_ms=0"
_HF = "gpt2|llama|lora|causal|bert|t5|vit"
_UNCAPTURED = {
    "^(buffers that change|batch norm under a gradient penalty)": ["can't be captured", "data and sharded"],
}

test_a_fleet_gets_what_one_process_gets = exactness_test(
    {
        "2 ranks": Fleet(f"spmd:gflops=0.002/0.001,{FREE}", 2, only="sgd|mlp|sparse"),
    },
    refused=_UNCAPTURED,
)
