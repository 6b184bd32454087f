"""A TRL script, with one import changed: LoRA on a small chat model.

oddfleet run --devices cuda:0,cuda:1 examples/fine_tune.py [MODEL]
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

from oddfleet.hf import SFTTrainer  # In place of: from trl import SFTTrainer

sums = [{"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a in range(12) for b in range(12)]
data = Dataset.from_list(sums).train_test_split(test_size=16, seed=0)

arguments = SFTConfig(
    "runs/sums",
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    learning_rate=1e-3,
    logging_steps=2,
    eval_strategy="epoch",
    pad_to_multiple_of=None,
    bf16=torch.cuda.is_available(),
    dataloader_pin_memory=torch.cuda.is_available(),
)
trainer = SFTTrainer(
    sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
    arguments,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
