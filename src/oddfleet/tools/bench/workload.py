"""What the contenders train: a model with random weights on random rows, since neither changes what a step costs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from oddfleet import torch_compat
from oddfleet.config.errors import Error
from oddfleet.data.batch import read_batch
from oddfleet.data.loss import LossFunction, as_loss
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.nn import MoE, Routing
from oddfleet.recipes.models.language import GPT
from oddfleet.recipes.models.presets import IMAGE_MODELS, LANGUAGE_MODELS, MOE_MODELS
from oddfleet.recipes.tasks.pretrained import ModelKind, auto_class, kinds_of, load_config, most_positions
from oddfleet.tools.bench.options import Setup
from oddfleet.tools.bench.own_model import make_own_model, names_own_model

# A Hugging Face model as a workload. Only its configuration is read, so no weights are downloaded.

_TOKEN_ARGUMENTS = {"seq2seq": ("input_ids", "decoder_input_ids"), "speech": ("decoder_input_ids",)}
_HUB_SIDE = 224


class HubModel(NamedTuple):
    build: Callable[[], nn.Module]
    row_shape: tuple[int, ...]
    classes: int


class Logits(nn.Module):
    """Takes one tensor and returns one, as the built-in models do."""

    def __init__(self, model: nn.Module, arguments: tuple[str, ...], sound: tuple[int, int] | None) -> None:
        super().__init__()
        self.model = model
        self._arguments = arguments
        self._sound = sound

    def forward(self, inputs: Tensor) -> Tensor:
        arguments = dict.fromkeys(self._arguments, inputs)
        if self._sound:
            dtype = next(self.model.parameters()).dtype
            arguments["input_features"] = inputs.new_zeros((len(inputs), *self._sound), dtype=dtype)
        logits: Tensor = self.model(**arguments).logits
        return logits


def open_hub_model(setup: Setup) -> HubModel:
    config = _read_config(setup.model)
    kind = _choose_kind(setup.model, config)
    if kind == "image":
        arguments: tuple[str, ...] = ("pixel_values",)
        row_shape, classes = _size_images(setup, config)
    else:
        arguments = _TOKEN_ARGUMENTS.get(kind, ("input_ids",))
        row_shape, classes = _size_text(setup, config.get_text_config())

    def build() -> nn.Module:
        model = auto_class(kind).from_config(config, dtype=torch.get_default_dtype(), trust_remote_code=False)
        # Whisper always hears 30 seconds, in two frames for each position of its encoder.
        sound = (config.num_mel_bins, 2 * config.max_source_positions) if kind == "speech" else None
        return Logits(model, arguments, sound)

    return HubModel(build, row_shape, classes)


def _read_config(name: str) -> Any:
    try:
        return load_config(name)
    except Error as error:
        if "/" in name:
            raise
        known = ", ".join([*LANGUAGE_MODELS, *IMAGE_MODELS])
        cause = str(error.__cause__ or error).splitlines()[0]
        raise Error(
            f"Unknown model '{name}'. The known ones: {known}. It is no Hugging Face model either: {cause}"
        ) from error


def _choose_kind(name: str, config: Any) -> ModelKind:
    """The one that the model was saved as, or else the first that it can take."""
    saved, possible = kinds_of(config)
    kind = next(iter(saved + possible), None)
    if kind is None or (kind == "speech" and config.model_type != "whisper"):
        raise Error(
            f"{name} is a {config.model_type}, for which bench cannot make up batches. Choose a language model, an "
            "image classifier, or Whisper."
        )
    return kind


def _size_images(setup: Setup, config: Any) -> tuple[tuple[int, ...], int]:
    side = setup.image_size or getattr(config, "image_size", _HUB_SIDE)
    if hasattr(config, "image_size"):
        config.image_size = side
    config.num_labels = setup.classes or config.num_labels
    sides = (side, side) if isinstance(side, int) else tuple(side)
    return (getattr(config, "num_channels", 3), *sides), config.num_labels


def _size_text(setup: Setup, config: Any) -> tuple[tuple[int, ...], int]:
    positions = most_positions(config)
    if positions < setup.length:
        raise Error(f"{setup.model} takes rows of up to {positions} tokens. Give --length {positions} or less.")
    config.use_cache = False
    config.vocab_size = setup.vocabulary or config.vocab_size
    if (getattr(config, "pad_token_id", None) or 0) >= config.vocab_size:
        config.pad_token_id = 0
    return (setup.length,), config.vocab_size


InputsAndTargets = tuple[Tensor, Tensor]

_VOCABULARY = 256
_CHANNELS = 3
_SIDE = 32
_CLASSES = 10
_STATES = {"adamw": 2, "adam": 2, "sgd": 0, "nesterov": 1}


@dataclass(frozen=True)
class Workload:
    setup: Setup
    build: Callable[[], nn.Module]
    row_shape: tuple[int, ...]
    """Of tokens, or of an image's channels and pixels."""
    classes: int
    """The vocabulary, for a language model."""
    own: tuple[LossFunction, Any] | None = None
    """The loss and the batch of a user's own model."""

    @property
    def loss(self) -> LossFunction:
        return self.own[0] if self.own else loss

    @property
    def rows(self) -> int:
        return read_batch(self.own[1]).samples if self.own else self.setup.rows

    @property
    def length(self) -> int | None:
        return self.row_shape[0] if len(self.row_shape) == 1 else None

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.setup.dtype)
        return dtype

    @property
    def bytes_per_parameter(self) -> int:
        """The weight, its gradient and the optimizer's state."""
        return self.dtype.itemsize * (2 + _STATES[self.setup.optimizer])

    def model(self, *, meta: bool = False) -> nn.Module:
        """A new model, the same for every contender and rank."""
        if self.own:  # It may read files, and decides itself where it is built.
            return self.build().train()
        torch.manual_seed(0)
        with _default_dtype(self.dtype), torch.device("meta") if meta else contextlib.nullcontext():
            return self.build().train()

    def batch(self, step: int) -> Any:
        """The inputs and targets of the global batch, or the user's own."""
        if self.own:
            return self.own[1]
        rows = self.setup.rows
        generator = torch.Generator().manual_seed(step)
        if self.length is None:
            images = torch.randn(rows, *self.row_shape, generator=generator).to(self.dtype)
            return images, torch.randint(self.classes, (rows,), generator=generator)
        ids = torch.randint(self.classes, (rows, self.length + 1), generator=generator)
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    def optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        name = self.setup.optimizer
        if name in ("sgd", "nesterov"):
            return torch.optim.SGD(parameters, lr=1e-3, momentum=0.9 * _STATES[name], nesterov=name == "nesterov")
        epsilon = 1e-3 if self.dtype == torch.float16 else 1e-8  # The usual one would round to zero.
        return (torch.optim.AdamW if name == "adamw" else torch.optim.Adam)(parameters, lr=1e-3, eps=epsilon)


def make_workload(setup: Setup) -> Workload:
    name = setup.model
    if setup.precision != "none" and setup.dtype != "float32":
        raise Error(f"--precision {setup.precision} mixes 16 bits with float32 parameters. Omit it, or omit --dtype.")
    if names_own_model(name):
        return _own_workload(setup)
    if setup.experts and name not in MOE_MODELS:
        raise Error(f"--experts is for the built-in mixtures of experts, and {name} is not one. Omit it.")
    if name in LANGUAGE_MODELS:
        vocabulary = setup.vocabulary or _VOCABULARY
        experts = {"experts": setup.experts} if setup.experts else {}
        build = partial(LANGUAGE_MODELS[name], vocabulary, setup.length, **experts)
        workload = Workload(setup, build, (setup.length,), vocabulary)
    elif name in IMAGE_MODELS:
        side = setup.image_size or _SIDE
        classes = setup.classes or _CLASSES
        build = partial(IMAGE_MODELS[name], _CHANNELS, side, classes)
        workload = Workload(setup, build, (_CHANNELS, side, side), classes)
    else:
        workload = Workload(setup, *open_hub_model(setup))
    if workload.length and (setup.image_size or setup.classes):
        raise Error(
            f"{name} is a language model, so it takes --vocabulary and --length, not --image-size or --classes."
        )
    if not workload.length and setup.vocabulary:
        raise Error(f"{name} is an image model, so it takes --image-size and --classes, not --vocabulary.")
    return workload


def _own_workload(setup: Setup) -> Workload:
    flags = {"rows": "batch-size", "image_size": "image-size"}
    for field in ("rows", "length", "vocabulary", "image_size", "classes", "experts", "dtype", "meta"):
        if getattr(setup, field) != getattr(Setup, field):
            raise Error(
                f"{setup.model} makes its own model and batch, so --{flags.get(field, field)} can't apply. Omit it."
            )
    _, own_loss, batch = make_own_model(setup.model)
    return Workload(setup, lambda: make_own_model(setup.model).model, (), 0, (own_loss, batch))


def logits_of(model: nn.Module, inputs: Tensor) -> Tensor:
    output: Any = model(inputs)
    logits: Tensor = output[0] if isinstance(output, tuple) else output  # An LSTM returns its state as well.
    return logits


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)  # A sum over many tokens overflows float16.
    return F.cross_entropy(logits.flatten(0, -2).to(wide), targets.flatten())


def loss(model: nn.Module, batch: InputsAndTargets) -> Tensor:
    if not has_router(model):
        return cross_entropy(logits_of(model, batch[0]), batch[1])
    with Routing(model) as routing:
        logits = logits_of(model, batch[0])
    return cross_entropy(logits, batch[1]) + routing.loss


def has_router(model: nn.Module) -> bool:
    return any(isinstance(module, MoE) for module in model.modules())


def place_buffers(model: nn.Module, device: torch.device) -> None:
    """Those on the meta device become zeros, which are valid positions, and cost what the true values do."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device))


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


# The floating-point operations of a step: those of its matrix products, convolutions and attention.
#
# GPT has a formula (Narayanan et al. 2021). Any other model runs one row under `torch.utils.flop_counter`.


class Flops(NamedTuple):
    step: float
    recomputed: float
    """What running the blocks' forward a second time adds."""


def step_flops(workload: Workload, *, may_run: bool = True) -> Flops:
    """Unless it `may_run`, a model that can't be counted on the meta device raises."""
    model = workload.model(meta=True)
    if type(model) is not GPT or workload.length is None:
        return count_flops(workload, may_run=may_run)
    length = workload.length
    width = model.tokens.embedding_dim
    tokens = workload.setup.rows * length
    blocks = tokens * len(model.blocks) * (24 * width**2 + 4 * length * width)
    return Flops(3 * (blocks + 2 * tokens * width * workload.classes), blocks)


def count_flops(workload: Workload, *, may_run: bool = True) -> Flops:
    if workload.own:
        batch = read_batch(workload.batch(0))
        few = batch.first(2)
        part = _count(workload.model(), workload.loss, batch.take(few, torch.device("cpu")))
        return Flops(*(flops * batch.samples / len(few) for flops in part))
    rows = 1 if workload.length else 2  # BatchNorm may need two.
    inputs, targets = (tensor[:rows] for tensor in workload.batch(0))
    try:
        part = _count(workload.model(meta=True), loss, (inputs.to("meta"), targets.to("meta")))
    except Exception:  # The model looks at its data, as a router does.
        if not may_run:
            raise
        # Weights that nothing writes to take no memory, while gradients would. Backward costs two forwards.
        model = workload.model(meta=True)
        place_buffers(model, inputs.device)
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(torch.empty_like(parameter, device="cpu"), requires_grad=False))
        forward = _count(model, loss, (inputs, targets))
        part = Flops(3 * forward.step, forward.recomputed)
    return Flops(*(flops * workload.setup.rows / len(inputs) for flops in part))


def _count(model: nn.Module, function: LossFunction, batch: Any) -> Flops:
    counter = torch_compat.flop_counter()
    starts: list[int] = []
    ends: list[int] = []
    for block in repeated_blocks(model).values():
        block.register_forward_pre_hook(lambda *_: starts.append(counter.get_total_flops()))
        block.register_forward_hook(lambda *_: ends.append(counter.get_total_flops()))
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # A fused kernel's backward does other work on each device.
        stack.enter_context(counter)
        mean = as_loss(function(model, batch)).mean
        if mean.requires_grad:
            mean.backward()
    return Flops(counter.get_total_flops(), sum(ends) - sum(starts))
