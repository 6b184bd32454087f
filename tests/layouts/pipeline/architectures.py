"""Jobs for stages without a graph: the field's architectures, and one model for each way around a block's result."""

import ctypes

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import hf_models, toy
from tests.exactness.table import JOBS as TABLE
from tests.exactness.table import Job
from tests.layouts.pipeline import models
from tests.ranks import rank

_DEEP = hf_models.ENCODER | {"num_hidden_layers": 3}
_DECODER = _DEEP | {"num_key_value_heads": 1, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _of(model, batch=hf_models.text, optimizers=("sgd",)):
    return Job(model, None, batch, tolerance=2e-5, optimizers=optimizers)


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER, **settings))


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, dropout_rate=0.0, vocab_size=32, decoder_start_token_id=0)
    )


def _mixtral():
    settings = {"num_local_experts": 2, "output_router_logits": True, "experts_implementation": "eager"}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**_DECODER, **settings))


def _flux():
    """Two lists of blocks, each of which passes two tensors, and all read one embedding of the time."""
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 4, "pooled_projection_dim": 4}
    model = FluxTransformer2DModel(in_channels=4, num_layers=2, num_single_layers=2, axes_dims_rope=(2, 2, 4), **sizes)
    model.enable_gradient_checkpointing()
    return model


def _latents(step):
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(6, *shape, generator=generator, dtype=torch.float64) for shape in [(5, 4), (3, 4), (4,), ()]]


def _denoising(model, batch):
    image, text, pooled, time = batch
    places = {"img_ids": torch.arange(15.0).view(5, 3), "txt_ids": torch.zeros(3, 3)}
    return F.mse_loss(model(image, text, pooled, time, **places).sample, image)


class Stack(nn.Module):
    """Four blocks, and `glue(model, x)` around them."""

    def __init__(self, glue, block=lambda: nn.Linear(4, 4)):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(4))
        self.head = nn.Linear(4, 2)
        self.offset = nn.Parameter(torch.ones(4))
        self.glue = glue

    def forward(self, x):
        return self.head(self.glue(self, x))


def _through(model, x, call=lambda block, x: block(x)):
    for block in model.blocks:
        x = call(block, x).tanh()
    return x


class _Doubling(torch.autograd.Function):
    """Reads memory by its address, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        copy = torch.empty_like(x)
        ctypes.memmove(copy.data_ptr(), x.data_ptr(), x.nbytes)
        return copy + x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class _WithKernel(nn.Linear):
    def forward(self, x):
        return _Doubling.apply(super().forward(x))


def _branching(block, x):
    y = block(x)
    if rank() == 0:
        bool(y.isnan().any())  # As if to log it. No other stage may take this for its own answer.
    return y if y.isfinite().all() else x


def _branching_in_a_helper(block, x):
    def holds(condition):
        return bool(condition)

    y = block(x)
    return y if not (rank() == 0 and holds(y.isnan().any())) and holds(y.isfinite().all()) else x


def _late_skip(model, x):
    """Stand-in weights never take this way."""
    first = model.blocks[0](x)
    x = first
    for block in model.blocks[1:]:
        x = block(x.tanh())
    return x + first * model.offset if bool((model.offset.detach() - 1).abs().max() < 0.05) else x


def _written_in_place(block, x):
    y = block(x)
    y[:, :2] *= 2
    y += x
    return y


class _Stashing(nn.Linear):
    def forward(self, x):
        self.kept = super().forward(x)
        return self.kept


class _Telling(nn.Linear):
    def forward(self, x, notes):
        notes.append(2)
        return super().forward(x)


def _by_a_list(model, x):
    notes = []
    return _through(model, x, lambda block, x: block(x, notes)) * len(notes)


def _stack(glue, **options):
    return Job(lambda: Stack(glue, **options), optimizers=("sgd",))


JOBS = TABLE | {
    "deep llama": _of(lambda: llama(tie_word_embeddings=True), optimizers=("sgd", "adamw")),
    "deep llama with lora": _of(lambda: hf_models.lora(hf_models.checkpointed(llama(tie_word_embeddings=True)))),
    "deep qwen": _of(lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**_DECODER, head_dim=8))),
    "deep gemma": _of(lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**_DECODER, head_dim=8, sliding_window=4))),
    "deep bert": _of(lambda: hf.BertForMaskedLM(hf.BertConfig(**_DEEP, **hf_models.STEADY, vocab_size=32))),
    "deep vit": _of(
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**_DEEP, image_size=8, patch_size=4, num_labels=3)),
        hf_models.images,
    ),
    "deep t5": _of(_t5),
    "deep flux": Job(_flux, _denoising, _latents, optimizers=("sgd",), tolerance=2e-5),
    "deep skips": Job(models.Skips, optimizers=("sgd",)),
    "deep, tied and frozen": Job(models.Tied, options={"clip_norm": 0.1}, optimizers=("sgd",)),
    "deep, with fewer rows than stages": Job(models.deep, batch=models.few_rows, optimizers=("sgd",)),
    "deep, with kernels": _stack(lambda model, x: _Doubling.apply(_through(model, x)), block=lambda: _WithKernel(4, 4)),
    "deep, with branches": _stack(lambda model, x: _through(model, x, _branching)),
    "deep, with branches in a helper": _stack(lambda model, x: _through(model, x, _branching_in_a_helper)),
    "deep, with a skip that the dry run misses": _stack(_late_skip),
    "deep, with writes in place": _stack(lambda model, x: _through(model, x * model.offset, _written_in_place)),
    "deep, in checkpoints": _stack(lambda m, x: _through(m, x, lambda *each: checkpoint(*each, use_reentrant=False))),
    "deep, with a weight in the loss": Job(
        lambda: Stack(_through), lambda m, b: toy.loss(m, b) + m.blocks[0].weight.square().sum(), optimizers=("sgd",)
    ),
    "hidden: reentrant checkpoints": _stack(
        lambda m, x: _through(m, x * m.offset, lambda *each: checkpoint(*each, use_reentrant=True))
    ),
    "hidden: an attribute": _stack(
        lambda model, x: _through(model, x) + model.blocks[0].kept, block=lambda: _Stashing(4, 4)
    ),
    "hidden: a list": _stack(_by_a_list, block=lambda: _Telling(4, 4)),
    "hidden: routers' logits": _of(_mixtral),
}
