"""A causal model's loss with no work on padding, or on logits that have no label.

A microbatch of conversations is packed into one row, in which attention runs on each by itself, through transformers'
attention interface. TRL's fused head then takes the labelled positions alone, a part of the logits at a time.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from oddfleet.data.loss import HALF_TOLERANCE, DefaultLoss, Loss
from oddfleet.data.modes import with_forwards
from oddfleet.nn.moe import is_fused
from oddfleet.recipes.tasks.task import Predict
from oddfleet.recipes.tasks.text import IGNORED, Row

_ATTENTION = "sdpa_by_sequence"
_TRIED_LENGTHS = (5, 3)


def may_pack(model: Any, length: int) -> bool:
    """As far as its classes and its config tell. `PackedLoss.check` tries it."""
    config = model.config.get_text_config()
    mixes_otherwise = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    has_window = (getattr(config, "sliding_window", None) or length) < length
    # A router's statistics would lose the padding mask that tells its batches apart.
    has_experts = hasattr(config, "output_router_logits") or any(map(is_fused, model.modules()))
    is_plain = config is model.config and config._attn_implementation == "sdpa" and model._supports_attention_backend
    return is_plain and not (mixes_otherwise or has_window or has_experts) and bool(importlib.util.find_spec("trl"))


def collate_packed(rows: list[Row]) -> dict[str, Tensor]:
    """One row. No conversation's first token is a label, or the one before would have to predict it."""
    positions = torch.cat([torch.arange(len(ids)) for ids, _ in rows])
    labels = torch.cat([labels for _, labels in rows]).masked_fill(positions == 0, IGNORED)
    ids = torch.cat([ids for ids, _ in rows])
    return {"input_ids": ids[None], "position_ids": positions[None], "labels": labels[None]}


class PackedLoss:
    """For batches of `collate_packed`, and for padded ones."""

    def __init__(self, model: Any) -> None:
        """It prepares the model, which may be peft's."""
        from transformers import AttentionInterface, AttentionMaskInterface
        from trl.trainer.utils import add_fused_lm_head

        self._base = model.get_base_model() if hasattr(model, "peft_config") else model
        AttentionInterface.register(_ATTENTION, functools.partial(_attend, AttentionInterface()["sdpa"]))
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        self._base.config._attn_implementation = _ATTENTION
        add_fused_lm_head(self._base)
        self._plain = DefaultLoss()
        self._is_exact = True

    def __call__(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Loss:
        return self._lean(model, batch) if self._is_exact else self._plain(model, _padded(batch))

    def check(self, predict: Predict, tokens: int) -> None:
        """Keep to the model's own loss on padded rows, unless this gives the same. Ids are below `tokens`."""
        generator = torch.Generator().manual_seed(0)
        rows = [
            torch.randint(tokens // 4, tokens // 2 + 1, (length,), generator=generator) for length in _TRIED_LENGTHS
        ]
        got, wanted = predict(collate_packed([(ids, ids) for ids in rows]), self._both)[0].tolist()
        is_16_bit = self._base.dtype.itemsize == 2
        self._is_exact = abs(got - wanted) <= (HALF_TOLERANCE / 4 if is_16_bit else 1e-3) * abs(wanted)

    @torch.no_grad()
    def _both(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        wanted = model(**_padded(batch)).loss
        try:
            return torch.stack([self._lean(model, batch).mean.to(wanted), wanted])[None]
        except (TypeError, AttributeError, RuntimeError):  # Its parts are not those that TRL's head expects.
            return torch.stack([wanted * torch.nan, wanted])[None]

    def _lean(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Loss:
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        inputs: dict[str, Any] = {name: tensor for name, tensor in batch.items() if name != "labels"}
        backbone = self._base.base_model
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        if "position_ids" in batch:
            # With a mask that hides nothing, transformers builds none of its own for the packed row.
            inputs |= {"attention_mask": torch.ones_like(targets), "sequence_lengths": _lengths(batch)}
            (labelled,) = (targets[0] != IGNORED).nonzero(as_tuple=True)
            targets = targets[:, labelled]
            forwards[backbone] = functools.partial(_at_positions, backbone.forward, labelled)
        with with_forwards(forwards):
            mean = model(**inputs, shift_labels=targets, fused_lm_head=True).loss
        return Loss(mean, (targets != IGNORED).sum())


def _attend(
    sdpa: Callable[..., Any], module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """The three are [row, head, position, feature], and the result [row, position, head, feature]."""
    lengths = options.pop("sequence_lengths", None)
    if lengths is None:
        return sdpa(module, query, key, value, mask, **options)[0], None
    sequences = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([sdpa(module, *sequence, None, **options)[0] for sequence in sequences], dim=1), None


def _at_positions(forward: Callable[..., Any], positions: Tensor, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    output.last_hidden_state = output.last_hidden_state[:, positions]
    return output


def _lengths(batch: Mapping[str, Tensor]) -> list[int]:
    positions = batch["position_ids"][0]
    starts = (positions == 0).nonzero().flatten().tolist()
    return [stop - start for start, stop in itertools.pairwise([*starts, len(positions)])]


def _padded(batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if "position_ids" not in batch:
        return batch
    lengths = _lengths(batch)
    ids, labels = (batch[name][0].split(lengths) for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(list(ids), batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], batch_first=True),
        "labels": pad_sequence(list(labels), batch_first=True, padding_value=IGNORED),
    }
