"""The choices that make a task. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Literal

from oddfleet.config.errors import Error

_LEAST = {"batch_size": 1, "length": 2, "image_size": 1, "lora": 1, "lora_alpha": 1, "experts": 2, "samples": 0}


@dataclass(frozen=True)
class TaskOptions:
    """None leaves a choice to the model and the data."""

    model: str = "gpt"
    """A preset, or the hub name or folder of a Hugging Face model."""
    data: str | None = None
    """A file, a folder or `hf:NAME[:CONFIG]`. Default: the help topics that ship with Python."""
    eval_data: str | None = None
    """Held-out data. Default: the data's own validation or test split, or else a part of the training data."""
    all_files: bool = False
    """Train on all of the data, where its names leave unclear which part is held out."""
    batch_size: int | None = None
    """Rows in a global batch."""
    tokens: str | None = None
    """`bytes`, `words`, or the hub name or folder of a tokenizer. Default: the model's own; bytes; for moe, words."""
    length: int | None = None
    """Tokens in a row. Default: by the model, and for conversations enough to hold them."""
    overflow: Literal["cut", "split"] = "cut"
    """A conversation that is too long loses its end, or goes on in more rows, which don't see its start."""
    records: Literal["messages", "sharegpt", "alpaca", "prompt-completion", "text"] | None = None
    """What records are read as. Default: by their fields."""
    text_field: str = "text"
    """The field or column that holds a record's text."""
    image_size: int | None = None
    """The side, in pixels, of the square images that the model sees."""
    augment: bool = True
    """Whether training images are cropped at random."""
    flip: bool = False
    """Also mirror them at random. That is wrong for digits, letters, and whatever else has a left and a right."""
    lora: int | None = None
    """The rank of LoRA adapters, which then train in place of the weights."""
    lora_alpha: int | None = None
    """Adapters are scaled by this over their rank. Default: the rank."""
    lora_dropout: float = 0.0
    """The part of an adapter's inputs that is dropped in training."""
    lora_targets: str | None = None
    """The layers that get adapters, as in q_proj,v_proj. Default: every linear layer but the head."""
    quantize: Literal["nf4"] | None = None
    """Keep the frozen weights of --lora in 4 bits. Each rank quantises only those that it holds."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Of the other frozen weights. Default: as saved, unless CPUs would emulate that; with --quantize, the fastest."""
    gradient_checkpointing: bool = False
    """Recompute a Hugging Face model's activations, to save memory."""
    experts: int | None = None
    """In each layer of a mixture of experts. Default: 8 for moe, and two a rank for moe-large."""
    capacity: float | None = None
    """An expert takes at most this many times its even part of a batch's tokens. Default: none is dropped."""
    samples: int = 3
    """How many held-out prompts a language model continues at each evaluation."""

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and value < least:
                raise Error(f"{flag(name)} must be at least {least}, but is {value}.")
        if self.capacity is not None and not self.capacity > 0:
            raise Error(f"--capacity must be above 0, but is {self.capacity}.")
        if not 0 <= self.lora_dropout < 1:
            raise Error(f"--lora-dropout must be at least 0 and below 1, but is {self.lora_dropout}.")
        for name in ("model", "data", "eval_data", "tokens", "text_field", "lora_targets"):
            if getattr(self, name) == "":
                raise Error(f"{flag(name)} is empty. Give it a value, or leave it out.")

    @property
    def on_meta(self) -> bool:
        """Whether the model is built without values, for the trainer to fill shard by shard."""
        return self.quantize is not None

    @property
    def may_pack(self) -> bool:
        """Whether the layout can take batches that are collated apart, and a loss with kernels of its own."""
        return True

    def refuse(self, *names: str, because: str) -> None:
        """Raises if one of these options is set, since ignoring it would mislead."""
        for name in names:
            if getattr(self, name) != getattr(TaskOptions, name):
                raise Error(f"{flag(name)} does not apply to {self.model}, {because}. Leave it out.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
