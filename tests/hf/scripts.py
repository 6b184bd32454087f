"""Small scripts for transformers' and TRL's trainers. Each takes a function that turns a class into the one to use."""

import contextlib
import io
import random
import warnings

import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl

from tests import hf_models

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(20))]
ROWS = 23  # So that the last batch is short.


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", model_input_names=["input_ids", "attention_mask"]
    )


def tokens(*key):
    draw = random.Random(str(key))
    return [draw.randrange(3, len(WORDS)) for _ in range(draw.randint(2, 7))]


def words(*key):
    return "".join(f" {WORDS[token]}" for token in tokens(*key))


def splits(row):
    train, held_out = (datasets.Dataset.from_list([row(n) for n in rows]) for rows in (range(ROWS), range(50, 61)))
    return {"train_dataset": train, "eval_dataset": held_out, "processing_class": tokenizer()}


def arguments(kind, folder, **changes):
    usual = {
        "per_device_train_batch_size": 6,
        "per_device_eval_batch_size": 3,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.2,
        "warmup_steps": 1,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(str(folder), **usual | changes)


def causal_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.2, **sizes)
    return transformers.LlamaForCausalLM(config).double()


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean(), "logit": result.predictions.mean()}


def classification(use, folder, kind=transformers.Trainer, callbacks=None, **changes):
    data = splits(lambda n: {"input_ids": tokens(n), "label": n % 3})
    args = arguments(transformers.TrainingArguments, folder, **changes)
    return use(kind)(hf_models.bert_classifier(), args, compute_metrics=accuracy, callbacks=callbacks, **data)


class WithClassWeights(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 5.0, 0.3]).to(outputs.logits))
        return (loss, outputs) if return_outputs else loss


def translation(use, folder, **changes):
    model = hf_models.t5()
    data = splits(lambda n: {"input_ids": tokens(n), "labels": [*tokens(n, "target"), 1]})
    changes |= {"predict_with_generate": True, "generation_max_length": 6}
    return use(transformers.Seq2SeqTrainer)(
        model,
        arguments(transformers.Seq2SeqTrainingArguments, folder, **changes),
        data_collator=transformers.DataCollatorForSeq2Seq(data["processing_class"], model),
        compute_metrics=lambda result: {"tokens": result.predictions.sum()},
        **data,
    )


def sft(use, folder, adapters=False, **changes):
    data = splits(lambda n: {"prompt": words(n), "completion": words(n, "answer")})
    args = arguments(trl.SFTConfig, folder, **{"max_length": 24, "pad_to_multiple_of": None} | changes)
    return use(trl.SFTTrainer)(causal_model(), args, peft_config=lora() if adapters else None, **data)


def dpo(use, folder, adapters=False, **changes):
    data = splits(lambda n: {"prompt": words(n), "chosen": words(n, "good"), "rejected": words(n, "bad")})
    args = arguments(trl.DPOConfig, folder, **changes)
    reference, config = (None, lora()) if adapters else (causal_model(), None)
    return use(trl.DPOTrainer)(causal_model(), reference, args, peft_config=config, **data)


ACCUMULATING = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2}
IN_SMALL_BATCHES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 5}
BEST = {"save_strategy": "epoch", "load_best_model_at_end": True, "metric_for_best_model": "logit"}
SCRIPTS = {
    "classification": (
        classification,
        ACCUMULATING | {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-4},
    ),
    "class weights, in small batches": (classification, IN_SMALL_BATCHES | {"kind": WithClassWeights}),
    "class weights": (classification, ACCUMULATING | {"kind": WithClassWeights, "max_grad_norm": 0}),
    "the best model": (classification, BEST | {"greater_is_better": False, "save_total_limit": 1}),
    "only the best model": (classification, BEST | {"save_only_model": True}),
    "translation": (translation, ACCUMULATING),
    "sft": (sft, ACCUMULATING),
    "sft with lora, in small batches": (sft, IN_SMALL_BATCHES | {"adapters": True}),
    "sft with packing and lora": (sft, {"packing": True, "adapters": True, "per_device_train_batch_size": 4}),
    "sft without padding": (sft, {"padding_free": True, "max_length": None}),
    "dpo": (dpo, {}),
    "dpo with adapters": (dpo, ACCUMULATING | {"adapters": True}),
    "dpo in small batches": (dpo, IN_SMALL_BATCHES),
}


@contextlib.contextmanager
def quietly():
    """Gives the warnings."""
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def outcome(name, use, folder, resume=None, **changes):
    """The weights and the logs, but for times, and how often a batch was not split."""
    script, settings = SCRIPTS[name]
    with quietly() as caught:
        torch.manual_seed(0)
        trainer = script(use, folder, **settings | changes)
        trainer.train(resume_from_checkpoint=resume)
        trainer.evaluate()
    logs = [
        {key: float(x) for key, x in line.items() if not key.endswith(("runtime", "_second", "_time"))}
        for line in trainer.state.log_history
    ]
    notices = [str(warning.message) for warning in caught if "is not split" in str(warning.message)]
    return {"weights": trainer.model.state_dict(), "logs": logs}, notices
