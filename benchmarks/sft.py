"""One TRL script, LoRA on SmolLM2-135M, with three trainers at the same global batch of 12 sequences of 48 tokens.

    oddfleet emulate --mbit 1000 --speeds 1,0.5 -- python benchmarks/sft.py alone|ddp|oddfleet

Download the model first, and set HF_HUB_OFFLINE=1, since emulated hosts reach no hub.
`alone` runs on the first host, and `ddp` is TRL's own trainer as torchrun starts it.
`--quantize` keeps the base in NF4, and `--memory` is each rank's budget.
"""

import argparse
import functools
import itertools
import os
import random
import resource
import statistics
import sys
import tempfile
import time

import psutil
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig, TrainerCallback

ROWS, TOKENS, WARM_STEPS = 12, 48, 3


class Clock(TrainerCallback):
    def __init__(self):
        self.ends = []
        self.sent = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())
        self.sent.append(psutil.net_io_counters().bytes_sent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["alone", "ddp", "oddfleet"])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--quantize", action="store_true")
    parser.add_argument("--memory")
    options = parser.parse_args()
    is_main = os.environ.get("RANK", "0") == "0"
    kind, rows = trl.SFTTrainer, ROWS // options.accumulation
    if options.trainer == "alone":
        if not is_main:
            return
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
    elif options.trainer == "ddp":
        rows //= int(os.environ["WORLD_SIZE"])
    else:
        from oddfleet.hf import SFTTrainer

        kind = functools.partial(SFTTrainer, fleet={"memory": options.memory} if options.memory else {})
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    start_bytes = psutil.Process().memory_info().rss
    draw = random.Random(0)
    data = Dataset.from_dict({"input_ids": [draw.choices(range(40000), k=TOKENS) for _ in range(ROWS * options.steps)]})
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=options.accumulation,
            max_steps=options.steps,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        clock = Clock()
        adapters = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        trainer = kind(
            model,
            arguments,
            train_dataset=data,
            peft_config=adapters,
            callbacks=[clock],
            quantization_config=nf4 if options.quantize else None,
        )
        start = time.perf_counter()
        loss = trainer.train().training_loss
        trainer.save_model()
    seconds = [after - before for before, after in itertools.pairwise([start, *clock.ends])]
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"rank {os.environ.get('RANK', 0)}: {start_bytes / 1e6:.0f} MB after the imports, {peak_bytes / 1e6:.0f} MB at "
        f"the peak; its host sent {(clock.sent[-1] - clock.sent[-2]) / 1e6:.2f} MB in the last step",
        file=sys.stderr,
    )
    if is_main:
        median = statistics.median(seconds[WARM_STEPS:])
        print(
            f"{options.trainer}: {median:.2f} s a step, the first {seconds[0]:.1f} s, loss {loss:.4f}", file=sys.stderr
        )
        print("all steps:", *(f"{each:.1f}" for each in seconds), file=sys.stderr)


if __name__ == "__main__":
    main()
