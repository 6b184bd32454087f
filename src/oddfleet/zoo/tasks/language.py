"""Language modelling: predict each next token, or each masked one, of text or of a conversation's replies."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oddfleet.spec.errors import Error
from oddfleet.zoo.models.lstm import LSTM
from oddfleet.zoo.models.presets import LANGUAGE_MODELS, MOE_MODELS, preset_length
from oddfleet.zoo.readers.corpus import tokenize
from oddfleet.zoo.readers.hub_tokenizer import HubTokenizer, load_tokenizer
from oddfleet.zoo.readers.text import open_text
from oddfleet.zoo.readers.tokenizers import Bytes, Tokenizer, learn_words
from oddfleet.zoo.tasks import pretrained
from oddfleet.zoo.tasks.losses import loss_of, transformers_loss
from oddfleet.zoo.tasks.masking import Masked
from oddfleet.zoo.tasks.options import TaskOptions
from oddfleet.zoo.tasks.sampling import Sampler
from oddfleet.zoo.tasks.task import Rows, Task, building, no_sample
from oddfleet.zoo.tasks.windows import IGNORED, Conversations, Row, Streams, Windows, cut_rows

PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    train: Windows | Conversations
    held_out: Windows | Conversations

    @property
    def prompt(self) -> Tensor:
        """The start of the held-out text; of a conversation, all that comes before the first reply."""
        ids, labels = self.held_out[0]
        first_reply = int((labels != IGNORED).int().argmax())
        return ids[: first_reply or PROMPT_TOKENS]


def preset_task(options: TaskOptions, preset: str) -> Task:
    has_experts = preset in MOE_MODELS
    length = options.length or preset_length(preset)
    text = _load_text(options, options.tokens or ("words" if has_experts else "bytes"), span=length + 1, overlap=1)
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
        sample=Sampler(_recurrent_logits if recurrent else _logits, text.tokenizer, text.prompt, length),
        save_assets=text.tokenizer.save,
    )
    if preset == "moe-large":  # As in fairscale's benchmark of this model.
        return replace(task, optimizer="adam", learning_rate=1e-3, clip_norm=0.0, clip_value=0.05)
    return task


def pretrained_task(options: TaskOptions, config: Any, kind: pretrained.Kind) -> Task:
    causal = kind == "causal"
    length = _pretrained_length(options, config, kind)
    # A masked model's row is framed by two special tokens.
    span, overlap = (length, 1) if causal else (length - 2, 0)
    text = _load_text(options, options.tokens or options.model, span, overlap)
    if text.tokenizer.size > (vocabulary := config.get_text_config().vocab_size):
        raise Error(
            f"The tokenizer has {text.tokenizer.size} tokens, but {options.model} embeds only {vocabulary}. "
            "Give --tokens the tokenizer that the model was trained with."
        )
    train, held_out = (text.train, text.held_out) if causal else _mask(text, options)
    model = pretrained.load_model(options, config, kind)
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
        sample=Sampler(_transformers_logits, text.tokenizer, text.prompt, length) if causal else no_sample,
        save_assets=text.tokenizer.save,
    )


def _load_text(options: TaskOptions, tokens: str, span: int, overlap: int) -> Text:
    options.refuse("image_size", because="which is a language model")
    source, held_out = open_text(options.data, options.text_field)
    if options.eval_data is not None:
        whole, split = open_text(options.eval_data, options.text_field)
        held_out = split or whole
    tokenizer: Tokenizer = (
        Bytes() if tokens == "bytes" else learn_words(source) if tokens == "words" else load_tokenizer(tokens)
    )
    corpus = tokenize(source, tokenizer)
    return Text(tokenizer, *cut_rows(corpus, tokenize(held_out, tokenizer) if held_out else None, span, overlap))


def _streams(windows: Windows, options: TaskOptions) -> Streams:
    batch_size = options.batch_size or min(20, windows.whole_rows)
    if batch_size > windows.whole_rows:
        raise Error(
            f"The text is too short for {batch_size} streams: it fills {windows.whole_rows} rows. "
            "Give more text, or a smaller --batch-size or --length."
        )
    return Streams(windows, batch_size)


def _pretrained_length(options: TaskOptions, config: Any, kind: pretrained.Kind) -> int:
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    if "roberta" in config.model_type or config.model_type in ("camembert", "mpnet"):
        most -= 2  # Their positions start after the padding token's.
    least = 3 if kind == "masked" else 2
    length = options.length or min(256, most)
    if not least <= length <= most:
        raise Error(f"{options.model} reads rows of {least} to {most} tokens, but --length is {length}.")
    return length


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
