"""`oddfleet train` on one rank beside TRL's `SFTTrainer`: LoRA on SmolLM2-135M, on chats whose lengths vary tenfold.

    python benchmarks/chats.py

Each contender is a process of its own, and trains on the same chats for one epoch, without gradient checkpointing.
The first step doesn't count, and the others are taken to hold equally many chats. Only replies are learnt.
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, STEPS = 8, 5
OF_TRL = {
    "padded": {},
    "padding-free": {"padding_free": True, "max_length": None},
    "packed": {"packing": True, "max_length": 256, "per_device_train_batch_size": 4},
}
WORDS = ["the", "a", "of", "and", "to", "in", "is", "that", "it", "with", "for", "on", "as", "was", "by"]


def chat(draw):
    words = round(20 * 10 ** draw.random())
    texts = (" ".join(draw.choices(WORDS, k=words // 2)) for _ in range(2))
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]


def with_oddfleet(folder, note):
    from oddfleet.recipes.job.events import Stepped
    from oddfleet.recipes.job.request import JobRequest
    from oddfleet.recipes.job.start import run_job

    flags = {"model": MODEL, "data": str(folder / "train.jsonl"), "eval_data": str(folder / "one.jsonl"), "lora": 8}
    flags |= {"dtype": "float32", "batch_size": ROWS, "epochs": 1, "samples": 0}
    run_job(JobRequest(flags=flags, out=folder / "run"), lambda event: isinstance(event, Stepped) and note())


def with_trl(folder, note, settings):
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            note()

    chats = [json.loads(line)["messages"] for line in (folder / "train.jsonl").read_text().splitlines()]
    data = Dataset.from_list([{"prompt": turns[:1], "completion": turns[1:]} for turns in chats])
    usual = {"per_device_train_batch_size": ROWS, "num_train_epochs": 1, "use_cpu": True, "bf16": False}
    usual |= {"gradient_checkpointing": False, "pad_to_multiple_of": None, "save_strategy": "no", "disable_tqdm": True}
    arguments = trl.SFTConfig(str(folder / "trl"), **usual | settings)
    adapters = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    trl.SFTTrainer(MODEL, arguments, train_dataset=data, peft_config=adapters, callbacks=[Clock()]).train()


def contend(name, folder):
    ends = []

    def note():
        ends.append(time.perf_counter())

    if name == "oddfleet":
        with_oddfleet(folder, note)
    else:
        with_trl(folder, note, OF_TRL[name])
    epoch_seconds = (ends[-1] - ends[0]) * len(ends) / (len(ends) - 1)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{name}: {epoch_seconds:.1f} s an epoch, {peak_gb:.2f} GB at the peak")


def main():
    draw = random.Random(0)
    lines = [json.dumps({"messages": chat(draw)}) for _ in range(ROWS * STEPS + 1)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.jsonl").write_text("\n".join(lines[1:]))
        Path(folder, "one.jsonl").write_text(lines[0])
        for name in ("oddfleet", *OF_TRL):
            output = subprocess.run(
                [sys.executable, __file__, name, folder], check=True, stdout=subprocess.PIPE, text=True
            )
            print(output.stdout.splitlines()[-1], flush=True)


if __name__ == "__main__":
    contend(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
