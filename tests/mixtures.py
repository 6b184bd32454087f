"""Tiny mixtures of experts, ours and transformers', with their losses and batches."""

import peft
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GptOssForCausalLM, MixtralForCausalLM, OlmoeForCausalLM, Qwen2MoeForCausalLM

import oddfleet
from oddfleet.nn import MoE, Routing

_SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
_TOKENS = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}


def _pretrained(kind, config, **options):
    # transformers' faster kernels take no float64.
    usual = {"num_hidden_layers": 2, "initializer_range": 0.3, "experts_implementation": "eager"}
    return kind(config(**_SIZES | _TOKENS | _ROUTED | usual | options))


def mixtral(**options):
    return _pretrained(MixtralForCausalLM, hf.MixtralConfig, **{"num_local_experts": 5} | options)


def qwen():
    """With a shared expert beside the routed ones, and so many that some get no token."""
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    return _pretrained(Qwen2MoeForCausalLM, hf.Qwen2MoeConfig, num_experts=24, num_hidden_layers=1, **sizes)


def olmoe():
    return _pretrained(OlmoeForCausalLM, hf.OlmoeConfig, num_experts=4, num_experts_per_tok=3, num_hidden_layers=1)


def gpt_oss():
    """Its experts have biases, transposed weights and a gate of their own."""
    return _pretrained(GptOssForCausalLM, hf.GptOssConfig, num_local_experts=3, head_dim=8, num_hidden_layers=1)


def with_adapted_experts(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"]))


class Expert(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down, self.unused = (
            nn.Linear(width, hidden),
            nn.Linear(hidden, width),
            nn.Parameter(torch.ones(2)),
        )

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Mixture(nn.Module):
    """Two layers of experts of unequal sizes."""

    def __init__(self, experts=5, k=2, reentrant=None, expert=Expert, **options):
        super().__init__()
        options = {"balance": 0.5, "z_loss": 0.1} | options
        self.first, self.last, self.reentrant = nn.Linear(4, 4), nn.Linear(4, 2), reentrant
        self.layers = nn.ModuleList(
            MoE([expert(4, 4 + e % 2) for e in range(experts)], 4, k, **options) for _ in range(2)
        )

    def forward(self, x, mask=None, layers=(0, 1)):
        x = self.first(x)
        for layer in (self.layers[index] for index in layers):
            kept = self.reentrant is None
            x = x + (layer(x, mask) if kept else checkpoint(layer, x, mask, use_reentrant=self.reentrant))
        return self.last(x)


def lopsided():
    """Every token goes to the first two experts."""
    model = Mixture(balance=0, z_loss=0)
    with torch.no_grad():
        model.first.bias[0] = 30
        for layer in model.layers:
            layer.router.weight.mul_(0.1)[:2, 0] = 0.2
    return model


def batch(step=0, rows=12, length=24):
    """Its tokens lean to other experts every step. Rows have from all to none of their tokens labelled."""
    generator = torch.Generator().manual_seed(step)
    x, y = (torch.randn(rows, length, width, generator=generator, dtype=torch.float64) for width in (4, 2))
    lean = 3 * torch.randn(4, generator=generator, dtype=torch.float64)
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1), generator=generator)
    return x + lean, y, mask, mask & (torch.arange(rows) % 4 < 3)[:, None] & (torch.arange(rows) < 9)[:, None]


def plain_loss(model, batch):
    x, y, mask, labelled = batch
    return ((model(x, mask) - y).square().mean(2) * labelled).sum() / labelled.sum(), labelled.sum()


def loss(model, batch):
    with Routing(model) as routing:
        mean, count = plain_loss(model, batch)
    metrics = {name: torch.as_tensor(value, dtype=torch.float64) for name, value in routing.metrics.items()}
    return oddfleet.Loss(mean + routing.loss, count, metrics)
