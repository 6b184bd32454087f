"""Language modelling: predict each next token, or each masked one, of text or of a conversation's replies."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oddfleet.config.errors import Error
from oddfleet.recipes.models.language import LSTM
from oddfleet.recipes.models.presets import LANGUAGE_MODELS, MOE_MODELS, preset_length
from oddfleet.recipes.tasks import pretrained
from oddfleet.recipes.tasks.options import TaskOptions
from oddfleet.recipes.tasks.packing import PackedLoss, collate_packed, may_pack
from oddfleet.recipes.tasks.task import Predict, Rows, Task, building, call_alone, no_check, no_sample
from oddfleet.recipes.tasks.text import (
    IGNORED,
    Conversations,
    Masked,
    Row,
    Streams,
    Text,
    Windows,
    load_text,
    loss_of,
    transformers_loss,
)
from oddfleet.recipes.tasks.tokenizer import HubTokenizer

# Tests that a causal model's loss predicts the next token, and that the model cannot see that token.
#
# transformers loads some models as causal that do neither: Bart's decoder expects labels that are shifted already, and
# BERT looks both ways unless its config says `is_decoder`. Either learns to copy, with a loss that looks splendid.

_LENGTH = 8
_ADVICE = "It would learn to copy its input. Choose another model, or train it from Python with a loss of your own."


def check_causal(name: str, model: Any, tokens: int, length: int, predict: Predict) -> None:
    """`tokens` is the size of the vocabulary, and `length` the most that the model reads."""
    length = min(length, _LENGTH)
    place = max(length // 4, 1)
    generator = torch.Generator().manual_seed(0)
    # Special tokens, which some models treat apart, have the first ids or the last.
    ids = torch.randint(tokens // 4, tokens // 2 + 1, (1, length), generator=generator, device="cpu")
    others = torch.cat([ids[:, :place], ids[:, place:] + 1], dim=1)

    def run(inputs: Tensor, label: int) -> tuple[Tensor, float]:
        """The logits, and the loss with a single label."""
        labels = torch.full_like(inputs, IGNORED)
        labels[0, place] = label
        batch = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs), "labels": labels}
        logits, loss = predict(batch, _logits_and_loss)
        return logits[0, :, :tokens].cpu(), float(loss)

    logits = run(ids, 0)[0]
    is_16_bit = 2 in (model.dtype.itemsize, logits.dtype.itemsize)  # The latter under mixed precision.
    logits = logits.float()
    change = (run(others, 0)[0] - logits).abs()
    # Experts' batches change with later tokens, and with them the rounding of earlier ones.
    is_rough = is_16_bit and any("expert" in name for name, _ in model.named_parameters())
    if change[:place].max() > change[place:].max() * (0.2 if is_rough else 1e-4):
        raise Error(f"{name} can see the token that it is to predict. {_ADVICE}")

    # In the difference of two losses, any auxiliary term cancels.
    before = logits[place - 1]
    gap = run(ids, int(before.argmin()))[1] - run(ids, int(before.argmax()))[1]
    expected = float(before.max() - before.min())
    if abs(gap - expected) > (0.1 if is_16_bit else 0.01) * expected + 1e-5:
        raise Error(f"The loss of {name} is not that of predicting the next token. {_ADVICE}")


@torch.no_grad()
def _logits_and_loss(model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    output = model(**batch)
    return output.logits, output.loss.reshape(1)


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


def pretrained_task(options: TaskOptions, config: Any, kind: pretrained.ModelKind) -> Task:
    causal = kind == "causal"
    least = 2 if causal else 3
    most = _most_tokens(config, kind)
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
    packs = causal and options.may_pack and may_pack(model, text.length)
    lean = PackedLoss(model) if packs else None

    def check(predict: Predict) -> None:
        if causal:
            check_causal(options.model, model, text.tokenizer.size, most, predict)
        if lean:
            lean.check(predict, text.tokenizer.size)

    if not options.on_meta:
        check(call_alone(model))
    padded = partial(collate_for_transformers, padding_id=getattr(config, "pad_token_id", None) or 0)
    return Task(
        model=model,
        weights=pretrained.weights(options),
        loss=lean or transformers_loss(model),
        train=train,
        held_out=held_out,
        collate=collate_packed if lean and isinstance(train, Conversations) else padded,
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


def _most_tokens(config: Any, kind: pretrained.ModelKind) -> int:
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
