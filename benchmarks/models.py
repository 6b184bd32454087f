"""Models of other kinds than the presets, for `--model`.

oddfleet emulate --mbit 100 -- oddfleet bench oddfleet --model benchmarks/models.py:tied_head
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH, BLOCKS = 8192, 256, 6
Batch = tuple[Tensor, Tensor]
Job = tuple[nn.Module, Callable[[nn.Module, Batch], Tensor], Batch]


class TiedModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(BLOCKS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def loss(model: nn.Module, batch: Batch) -> Tensor:
    output = model(batch[0])
    logits = output if isinstance(output, Tensor) else output.logits
    return F.cross_entropy(logits.flatten(0, -2), batch[1].flatten())


def text(vocabulary: int, rows: int, length: int) -> Batch:
    tokens = torch.randint(vocabulary, (rows, length))
    return tokens, tokens.roll(1, 1)


def tied_head() -> Job:
    """A language model whose head is tied to its embedding, and holds a third of its weights."""
    return TiedModel(), loss, text(VOCABULARY, 16, 128)


def dense_head() -> Job:
    """Three small convolutions before 25 M dense weights."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Linear(2048, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 10)]
    return nn.Sequential(*layers, nn.Flatten(), *head), loss, (torch.randn(128, 3, 32, 32), torch.randint(10, (128,)))


def mixtral() -> Job:
    """Two layers of eight experts, with 13 M parameters and no balance loss."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = MixtralConfig(vocab_size=256, num_hidden_layers=2, num_local_experts=8, use_cache=False, **sizes)
    return MixtralForCausalLM(config), loss, text(256, 16, 128)


def thin_llama() -> Job:
    """32 layers with almost no arithmetic. Its step shows the host's time, for which a fast GPU would wait."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=32, use_cache=False, **sizes)
    return LlamaForCausalLM(config), loss, text(256, 8, 16)
