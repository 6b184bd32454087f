from tests.exactness.suite import Fleet, exactness_test

# The table's small models have two or three layers, so longer pipelines take its transformers.
_DEEP = "^(gpt2|llama|lora|masked bert)"
# BatchNorm and all_rows need the batch in one pass.
_WHOLE = "batch norm|not a number|contrastive"

test_a_pipeline_gets_what_one_process_gets = exactness_test(
    {
        "auto on 2, measured": Fleet("pipeline", 2, only="mlp|gpt2|unequal|clipping by norm"),
        "auto on 2": Fleet("pipeline", 2, (3, 1), only="sgd|mlp|sparse"),
        "1 rank": Fleet("pipeline:activations=recompute", 1, only="(mlp|batch norm|gpt2)/sgd"),
        "gpipe, the main rank idle": Fleet(
            "pipeline:schedule=gpipe,microbatches=3", 3, (0, 1, 2), "(mlp|fewer.*|lora.*)/sgd"
        ),
        "1f1b on 3": Fleet("pipeline:schedule=1f1b,microbatches=3,order=2/0/1", 3, (1, 2, 1), f"{_DEEP}.*/sgd"),
        "zb-h1 on 4": Fleet("pipeline:schedule=zb-h1,microbatches=7", 4, (1, 1, 1, 1), f"{_DEEP}.*/adamw"),
        "zb-h2, recomputed": Fleet(
            "pipeline:schedule=zb-h2,activations=recompute,microbatches=7", 3, (1, 1, 3), "^(gpt2|masked bert)/sgd"
        ),
        "zb-v on 2": Fleet(
            "pipeline:schedule=zb-v,microbatches=2", 2, (1, 2), f"({_DEEP}.*|mlp|unequal.*|branches)/sgd"
        ),
        "2 replicas": Fleet(
            "pipeline:replicas=2", 4, (3, 3, 1, 1), "sgd|sparse", f"{_WHOLE}|late second|bert|t5|vit|shift|llama"
        ),
        "a GPU and a CPU": Fleet("pipeline", ["cuda:0", "cpu"], (3, 1)),
        "a CPU and a GPU, measured": Fleet("pipeline:activations=offload", ["cpu", "cuda:0"], only=_DEEP),
        "2 GPUs": Fleet("pipeline", ["cuda:0", "cuda:1"], (1, 2)),
    },
    refused={
        "gradient penalty": ["takes a gradient itself", "table.py", "data and sharded"],
        "buffers that change": ["changes the buffer", "data and sharded"],
        "late second term": ["all_rows needs the batch in one pass"],
    },
)
