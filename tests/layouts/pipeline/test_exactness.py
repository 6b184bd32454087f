from tests.exactness.suite import Fleet, exactness_test
from tests.exactness.table import JOBS, Job
from tests.layouts.pipeline import models

# The table's small models have two or three layers, so longer pipelines take its transformers, and these.
_JOBS = JOBS | {
    "deep skips": Job(models.Skips, optimizers=("sgd",)),
    "deep, with a hook": Job(models.Offset, batch=models.few_rows, optimizers=("sgd",)),
    "deep, frozen in the loss": Job(models.deep, models.frozen_for_a_term, optimizers=("sgd",)),
    "deep tied and frozen weights": Job(models.Tied, options={"clip_norm": 0.1}),
    "deep, called twice": Job(models.deep, models.twice, optimizers=("sgd",)),
    "deep, with rows picked by the batch": Job(models.deep, models.masked, optimizers=("sgd",)),
    "deep, with fewer rows than stages": Job(models.deep, batch=models.few_rows),
    "deep and annealed": Job(
        models.deep,
        JOBS["an annealed weight"].loss,
        before_step=JOBS["an annealed weight"].before_step,
        optimizers=("sgd",),
    ),
}

test_a_pipeline_gets_what_one_process_gets = exactness_test(
    {
        "auto on 2": Fleet("pipeline", 2, (3, 1), "sgd|mlp|sparse", "bert|shift|llama|lora|deep"),
        "auto on 3, measured": Fleet("pipeline", 3, only="deep (skips|tied).*adamw"),
        "1 rank": Fleet(
            "pipeline:activations=recompute", 1, only="(mlp|batch norm|one row is not a number|deep skips)/sgd"
        ),
        "gpipe, one idle": Fleet(
            "pipeline:schedule=gpipe,microbatches=3", 3, (0, 1, 2), "(deep.*(picked|frozen in|twice)|llama).*/sgd"
        ),
        "1f1b on 3": Fleet(
            "pipeline:schedule=1f1b,microbatches=7,order=2/0/1", 3, (1, 2, 1), "(deep.*(tied|annealed)|lora).*/sgd"
        ),
        "zb-h1 on 4": Fleet(
            "pipeline:schedule=zb-h1,microbatches=7",
            4,
            (1, 1, 1, 1),
            "deep(.*tied.*/adamw|.*(skips|fewer.*)/sgd)",
        ),
        "zb-h2 on 3": Fleet(
            "pipeline:schedule=zb-h2,activations=recompute,microbatches=7",
            3,
            (1, 1, 3),
            "(deep.*(skips|hook)|masked bert).*/sgd",
        ),
        "zb-v on 2": Fleet(
            "pipeline:schedule=zb-v,microbatches=7", 2, (1, 2), "(deep.*(tied|twice|hook).*|mlp|unequal.*|branches)/sgd"
        ),
        "2 replicas": Fleet(
            "pipeline:replicas=2", 4, (3, 3, 1, 1), "(deep tied|fewer|unequal|carried|branches|thaw).*/sgd|sparse"
        ),
        "groups on 3": Fleet("pipeline:order=0/1+2", 3, (2, 2, 1), "sgd|mlp|sparse", "bert|shift|llama|lora"),
        "groups on 5, measured": Fleet("pipeline:order=1+3/2/0+4", 5, only="deep.*(tied|skips).*/sgd"),
        "groups on 4, one without samples": Fleet(
            "pipeline:order=0+2/1+3,schedule=zb-v", 4, (3, 2, 1, 0), "(deep.*(tied|twice|fewer)|carried|gpt2).*/sgd"
        ),
        "2 replicas of groups": Fleet(
            "pipeline:order=0+1/2,replicas=2,schedule=1f1b", 6, (3, 1, 2, 1, 1, 1), "deep tied|carried.*/sgd|sparse"
        ),
        "unequal replicas on 3": Fleet("pipeline:order=1:2/0", 3, (1, 3, 2), "sgd|mlp|sparse", "bert|shift|llama|lora"),
        "unequal replicas on 6, measured": Fleet(
            "pipeline:order=0/3/4:1+2/5", 6, only="deep (tied|skips).*/(sgd|adamw)"
        ),
        "unequal replicas, one without samples": Fleet(
            "pipeline:order=0/2:1/3/4", 5, (0, 1, 0, 2, 1), "deep.*(tied|fewer).*/sgd"
        ),
        "a schedule as written": Fleet("pipeline:schedule=FFFBBWBWW/FBFWBFBWW", 2, (1, 2), "deep.*(tied|fewer).*/sgd"),
        "groups of GPUs": Fleet("pipeline:order=0+2/1", ["cuda:0", "cpu", "cuda:1"], (2, 1, 1), "(mlp|gpt2)/sgd"),
        "a GPU beside a pipeline": Fleet(
            "pipeline:order=0:1/2", ["cuda:0", "cpu", "cuda:1"], (2, 1, 1), "(mlp|gpt2)/sgd"
        ),
        "a GPU and a CPU": Fleet("pipeline", ["cuda:0", "cpu"], (3, 1), "sgd|fused"),
        "a CPU and a GPU": Fleet("pipeline:activations=offload", ["cpu", "cuda:0"], only="(deep|gpt2|lora).*/adamw"),
        "2 GPUs": Fleet("pipeline", ["cuda:0", "cuda:1"], (1, 2)),
    },
    refused={
        "gradient penalty": ["takes a gradient itself", "table.py", "data and sharded"],
        "buffers that change": ["changes the buffer", "data and sharded"],
    },
    jobs=_JOBS,
    quick="auto on 2",
)
