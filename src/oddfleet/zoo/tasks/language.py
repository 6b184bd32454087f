"""Language modelling: predict each next token, or each masked one, of text or of a conversation's replies."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oddfleet.spec.errors import Error
from oddfleet.zoo.models.lstm import LSTM
from oddfleet.zoo.models.presets import LANGUAGE_MODELS, MOE_MODELS, preset_length
from oddfleet.zoo.tasks import pretrained
from oddfleet.zoo.tasks.causality import check_causal
from oddfleet.zoo.tasks.hub_tokenizer import HubTokenizer
from oddfleet.zoo.tasks.losses import loss_of, transformers_loss
from oddfleet.zoo.tasks.masking import Masked
from oddfleet.zoo.tasks.options import TaskOptions
from oddfleet.zoo.tasks.task import Rows, Task, building, call_alone, no_check, no_sample
from oddfleet.zoo.tasks.text import Text, load_text
from oddfleet.zoo.tasks.windows import IGNORED, Row, Streams, Windows

_PRETRAINED_LENGTH = 256


def preset_task(options: TaskOptions, preset: str) -> Task:
    has_experts = preset in MOE_MODELS
    tokens = options.tokens or ("words" if has_experts else "bytes")
    text = load_text(options, tokens, usual=preset_length(preset), extra=1, overlap=1)
    length = text.length
    given = {name: value for name in ("experts", "capacity") if (value := getattr(options, name)) is not None}
    with building(options):
        model = LANGUAGE_MODELS[preset](text.tokenizer.size, length, **given)
    recurrent = isinstance(model, LSTM)
    streams = _streams(text.train, options) if recurrent and isinstance(text.train, Windows) else None
    width = model.get_parameter("tokens.weight").shape[1]
    task = Task(
        model=model,
        loss=loss_of(model),
        train=streams or text.train,
        held_out=text.held_out,
        collate=collate_shifted,
        batch_size=streams.batch_size if streams else options.batch_size or min(32, len(text.train)),
        learning_rate=3e-3 if recurrent else 3e-3 * 128 / width,  # Adam's best rate falls about as 1 / width.
        unit=text.tokenizer.unit,
        units_per_row=text.train.mean_span - 1,
        carries_state=streams is not None,
        figures=perplexity,
        sample=text.sampler(_recurrent_logits if recurrent else _logits, options.samples),
        length=length,
        has_template=text.has_template,
        overview=text.overview(),
        save_assets=text.tokenizer.save,
    )
    if preset == "moe-large":  # As in fairscale's benchmark of this model.
        return replace(task, optimizer="adam", learning_rate=1e-3, clip_norm=0.0, clip_value=0.05)
    return task


def pretrained_task(options: TaskOptions, config: Any, kind: pretrained.Kind) -> Task:
    causal = kind == "causal"
    least, most = 2 if causal else 3, _most_tokens(config, kind)
    if options.length and not least <= options.length <= most:
        raise Error(f"{options.model} reads rows of {least} to {most} tokens, but --length is {options.length}.")
    # A masked model's row is framed by two special tokens.
    extra, overlap = (0, 1) if causal else (-2, 0)
    tokens = options.tokens or options.model
    text = load_text(options, tokens, usual=_PRETRAINED_LENGTH, most=most, extra=extra, overlap=overlap)
    if text.tokenizer.size > (vocabulary := config.get_text_config().vocab_size):
        raise Error(
            f"The tokenizer has {text.tokenizer.size} tokens, but {options.model} embeds only {vocabulary}. "
            "Give --tokens the tokenizer that the model was trained with."
        )
    train, held_out = (text.train, text.held_out) if causal else _mask(text, options)
    model = pretrained.load_model(options, config, kind)
    check = partial(check_causal, options.model, model, text.tokenizer.size, most) if causal else no_check
    if not options.on_meta:
        check(call_alone(model))
    return Task(
        model=model,
        weights=pretrained.weights(options),
        loss=transformers_loss(model),
        train=train,
        held_out=held_out,
        collate=partial(collate_for_transformers, padding_id=getattr(config, "pad_token_id", None) or 0),
        batch_size=options.batch_size or min(8, len(train)),
        learning_rate=pretrained.learning_rate(options),
        unit=text.tokenizer.unit,
        units_per_row=text.train.mean_span,
        figures=perplexity,
        sample=text.sampler(_transformers_logits, options.samples) if causal else no_sample,
        check=check if options.on_meta else no_check,
        length=text.length,
        has_template=text.has_template,
        overview=text.overview(None if causal else held_out[0]),
        save_assets=text.tokenizer.save,
    )


def _streams(windows: Windows, options: TaskOptions) -> Streams:
    batch_size = options.batch_size or min(20, windows.whole_rows)
    if batch_size > windows.whole_rows:
        raise Error(
            f"The text is too short for {batch_size} streams: it fills {windows.whole_rows} rows. "
            "Give more text, or a smaller --batch-size or --length."
        )
    return Streams(windows, batch_size)


def _most_tokens(config: Any, kind: pretrained.Kind) -> int:
    most = pretrained.most_positions(config)
    for name, module in pretrained.skeleton(copy.deepcopy(config), kind).named_modules():
        # The positions of RoBERTa and its kin start after the padding token's.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            most = min(most, module.num_embeddings - module.padding_idx - 1)
    return most


def _mask(text: Text, options: TaskOptions) -> tuple[Rows, Rows]:
    if not isinstance(text.train, Windows) or not isinstance(text.held_out, Windows):
        raise Error(f"{options.model} is a masked language model and cannot learn replies. Choose a causal one.")
    inner = text.tokenizer.inner if isinstance(text.tokenizer, HubTokenizer) else None
    if inner is None or None in (inner.cls_token_id, inner.mask_token_id, inner.sep_token_id):
        raise Error(f"{options.model} needs a tokenizer with class, mask and separator tokens. Give it its own.")
    ids = text.tokenizer.size, inner.cls_token_id, inner.mask_token_id, inner.sep_token_id
    return Masked(text.train, *ids, is_fixed=False), Masked(text.held_out, *ids, is_fixed=True)


def collate_shifted(rows: list[Row]) -> dict[str, Tensor]:
    """Padding comes last, where a model that looks only back never sees it."""
    return {
        "ids": pad_sequence([ids[:-1] for ids, _ in rows], batch_first=True),
        "targets": pad_sequence([labels[1:] for _, labels in rows], batch_first=True, padding_value=IGNORED),
    }


def collate_for_transformers(rows: list[Row], padding_id: int) -> dict[str, Tensor]:
    return {
        "input_ids": pad_sequence([ids for ids, _ in rows], batch_first=True, padding_value=max(padding_id, 0)),
        "attention_mask": pad_sequence([torch.ones_like(ids) for ids, _ in rows], batch_first=True),
        "labels": pad_sequence([labels for _, labels in rows], batch_first=True, padding_value=IGNORED),
    }


def perplexity(loss: float) -> dict[str, float]:
    try:
        return {"perplexity": math.exp(loss)}
    except OverflowError:
        return {"perplexity": math.inf}


def _logits(model: Any, ids: Tensor) -> Any:
    return model(ids)


def _recurrent_logits(model: Any, ids: Tensor) -> Any:
    return model(ids)[0]


def _transformers_logits(model: Any, ids: Tensor) -> Any:
    return model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
