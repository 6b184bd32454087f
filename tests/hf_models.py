"""Tiny models from transformers, built from their configurations, with batches for each."""

import peft
import torch
import transformers as hf
from transformers import (
    BartForCausalLM,
    BertForMaskedLM,
    BertForSequenceClassification,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    T5ForConditionalGeneration,
    ViTForImageClassification,
)

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
STEADY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_TOKENS = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def gpt2():
    steady = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=64, **steady, **_TOKENS))


def llama():
    return LlamaForCausalLM(hf.LlamaConfig(**ENCODER, num_key_value_heads=1, **_TOKENS))


def bart_decoder():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    return BartForCausalLM(hf.BartConfig(**sizes, dropout=0.0, max_position_embeddings=32, **_TOKENS))


def masked_bert():
    return BertForMaskedLM(hf.BertConfig(**ENCODER, **STEADY, vocab_size=32))


def bert_classifier(labels=3):
    return BertForSequenceClassification(hf.BertConfig(**ENCODER, **STEADY, vocab_size=32, num_labels=labels))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0.0, vocab_size=32, decoder_start_token_id=0))


def vit():
    return ViTForImageClassification(hf.ViTConfig(**ENCODER, **STEADY, image_size=8, patch_size=4, num_labels=3))


def checkpointed(model, reentrant=False):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    model.config.use_cache = False
    return model


def lora(model):
    targets = ["c_attn"] if isinstance(model, GPT2LMHeadModel) else ["q_proj", "v_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=targets, task_type="CAUSAL_LM", fan_in_fan_out=len(targets) == 1, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def text(step, rows=7):
    """Rows of unequal length, of which unequal parts have labels, the first token too."""
    generator = torch.Generator().manual_seed(step)
    length = 6 + step
    ids = torch.randint(3, 32, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(3, length + 1, (rows, 1), generator=generator)
    labelled = mask & (torch.rand(rows, length, generator=generator) < torch.linspace(1, 0.2, rows)[:, None])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~labelled, -100)}


def labelled_text(step):
    return hf.BatchEncoding(text(step) | {"labels": (torch.arange(7) + step) % 3})


def scored_text(step):
    return text(step) | {"labels": torch.linspace(-1, step, 7, dtype=torch.float64)}


def images(step):
    pixels = torch.randn(7, 3, 8, 8, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    return {"pixel_values": pixels, "labels": (torch.arange(7) + step) % 3}
