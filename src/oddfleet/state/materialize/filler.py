"""`Filler`: the values of a model that was built on the meta device, for the boxes that each rank is to hold."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet import torch_compat
from oddfleet.comm.collectives import require_same, send
from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_name, dtype_named, from_bytes, host_bytes
from oddfleet.config.errors import Error
from oddfleet.config.units import format_names
from oddfleet.state.materialize.initial import Init, Initialiser, Kept, adapted_layer, kept_tensors
from oddfleet.state.materialize.sources import (
    WeightSource,
    find_packed,
    find_sources,
    find_untied,
    is_new_head,
    open_files,
    untie,
)
from oddfleet.state.quantized import is_packed
from oddfleet.state.shard import Box, box_shape, inside, whole_box


class Filler:
    """Making one checks that every blank has values to come, and fills the buffers. Parameters stay placeholders."""

    def __init__(
        self, group: Group, model: nn.Module, weights: object, init: Init | None, optimizers: Sequence[Optimizer] = ()
    ) -> None:
        if init is not None and not callable(init):
            raise Error(f"init must be a function that initialises one module, not a {type(init).__name__}.")
        tensors = kept_tensors(model) if isinstance(model, nn.Module) else []
        blanks = [kept for kept in tensors if kept.blank]
        self._group = group
        self._parameters: list[Kept] = []
        self.names: set[str] = set()
        """The parameters that were on the meta device."""
        self._sources: dict[Kept, WeightSource] = {}
        self._readers: list[int] = []
        self._stored: set[str] = set()

        generator = bytes(host_bytes(torch.get_rng_state())) if blanks and group.rank == 0 else b""
        messages = group.exchange_bytes("the filling of the model", [bool(blanks), weights is not None], generator)
        meta, given = zip(*(message.head["value"] for message in messages), strict=True)
        if not any(meta):
            _refuse_idle_arguments(any(given), init)
            return
        facts = {b.name: f"a meta tensor of {dtype_name(b.tensor.dtype)}{list(b.tensor.shape)}" for b in blanks}
        require_same(group, "their models", facts, "Build the same model on every rank, on the meta device on all.")
        if any(given):
            tensors = self._open(model, weights, optimizers, has_init=init is not None)
            blanks = [kept for kept in tensors if kept.blank]
        self._parameters = [blank for blank in blanks if blank.kind == "parameter"]
        self.names = {blank.name for blank in self._parameters}
        fresh = [blank for blank in blanks if blank.name not in self._stored]
        if packed := [blank.name for blank in fresh if is_packed(blank.tensor)]:
            raise Error(f"{format_names(packed)} are in 4 bits, and built on the meta device. Give weights= for them.")
        self._initialiser = Initialiser(tensors, fresh, init, from_bytes(messages[0].body, torch.uint8, (-1,)))
        self._initialiser.check()
        # Or the user's next draws, for a second model say, would repeat this one's.
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")))

        buffers = [blank for blank in blanks if blank.kind != "parameter"]
        whole = {blank.name: [whole_box(blank.tensor.shape)] for blank in buffers}
        values = {name: value for name, _, value in self._from_files(buffers, whole)}
        values |= {blank.name: value for blank, value in self._initialiser.buffers()}
        for blank in blanks:
            shape = blank.tensor.shape
            dtype = blank.tensor.dtype
            nothing = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
            value = values.get(blank.name, torch.full((), nothing, dtype=dtype, device="cpu").expand(shape))
            # Unlike torch.utils.swap_tensors, this keeps the object's class and attributes, and allows weak references.
            torch_compat.swap_contents(blank.tensor, value.detach().requires_grad_(blank.tensor.requires_grad))

    def fill(self, wanted: Mapping[str, Sequence[Box]]) -> Iterator[tuple[str, Box, Tensor]]:
        """The values of this rank's boxes of the parameters in `names`, on the CPU. All ranks run it to its end."""
        yield from self._from_files(self._parameters, wanted)
        for blank, value in self._initialiser.parameters({n for n in wanted if wanted[n]}) if self.names else ():
            for box in wanted.get(blank.name, ()):
                part = inside(value, whole_box(value.shape), box)
                yield blank.name, box, part.clone(memory_format=torch.contiguous_format)

    def _from_files(
        self, blanks: Sequence[Kept], wanted: Mapping[str, Sequence[Box]]
    ) -> Iterator[tuple[str, Box, Tensor]]:
        stored = [blank for blank in blanks if blank.name in self._stored]
        if stored and len(self._readers) < self._group.size:
            yield from self._hand_out(stored, wanted)
        for blank in stored if self._sources else ():
            for box in wanted.get(blank.name, ()):
                yield blank.name, box, self._read(blank, box)

    def _hand_out(
        self, stored: Sequence[Kept], wanted: Mapping[str, Sequence[Box]]
    ) -> Iterator[tuple[str, Box, Tensor]]:
        """The first rank that has the files reads for those that don't."""
        group = self._group
        reader = self._readers[0]
        lacking = {} if self._sources else {blank.name: list(wanted.get(blank.name, ())) for blank in stored}
        requests = group.exchange("the shards to fill", lacking)
        for blank in stored:
            askers: dict[Box, list[int]] = {}
            for rank, boxes in enumerate(requests):
                for bounds in boxes.get(blank.name, ()):
                    askers.setdefault(tuple((start, stop) for start, stop in bounds), []).append(rank)
            for box, ranks in askers.items():
                if group.rank in ranks:
                    send(group, part := torch.empty(box_shape(box), dtype=blank.tensor.dtype), reader, ranks)
                    yield blank.name, box, part
                else:
                    send(group, self._read(blank, box) if group.rank == reader else None, reader, ranks)

    def _read(self, blank: Kept, box: Box) -> Tensor:
        return self._sources[blank].read(box).to(blank.tensor.dtype)

    def _open(
        self, model: nn.Module, weights: object, optimizers: Sequence[Optimizer], *, has_init: bool
    ) -> list[Kept]:
        """Returns the model's tensors, of which the files may have untied some."""
        reader, self._readers = open_files(self._group, weights)
        tensors = kept_tensors(model)
        # Ranks without the files learn from the first that has them.
        untied = self._group.exchange("the untied weights", reader and find_untied(tensors, reader))[self._readers[0]]
        for slot in (slot for kept in tensors for slot in kept.slots if slot.name in untied):
            untie(slot, optimizers)
        tensors = kept_tensors(model)
        dtypes = {}
        if reader is not None:
            saved = [kept for kept in tensors if kept.kind in ("parameter", "buffer")]
            self._sources = find_sources(saved, reader)
            dtypes = find_packed(saved, self._sources, reader)
            _check_sources(str(weights), saved, self._sources, has_init=has_init)
        names = [kept.name for kept in self._sources if kept.blank]
        names, dtypes = self._group.exchange("the check of the weights", [names, dtypes])[self._readers[0]]
        self._stored = set(names)
        for kept in (kept for kept in tensors if kept.name in dtypes):
            vars(kept.tensor)["quant_state"].dtype = dtype_named(dtypes[kept.name])
        return tensors


def _refuse_idle_arguments(has_weights: bool, init: Init | None) -> None:
    advice = "The model has values, which it keeps. Build it under `with torch.device('meta'):`, or leave that out."
    if has_weights:
        raise Error(f"weights= fills a model on the meta device. {advice}")
    if init is not None:
        warnings.warn(f"init= fills a model on the meta device. {advice}", stacklevel=4)


def _check_sources(
    weights: str, saved: Sequence[Kept], sources: Mapping[Kept, WeightSource], *, has_init: bool
) -> None:
    for kept, source in sources.items():
        if kept.blank and source.shape != kept.tensor.shape:
            raise Error(
                f"{kept.name} has the shape {source.shape} in {weights} and {tuple(kept.tensor.shape)} in the model. "
                "Build the model as it was saved, or give it its own weights."
            )
    missing = [
        kept
        for kept in saved
        if kept.blank
        and kept not in sources
        and adapted_layer(kept.slots[0]) is None
        and not kept.name.endswith("num_batches_tracked")
    ]
    unexpected = [kept.name for kept in missing if not (sources and (has_init or is_new_head(kept)))]
    if unexpected:
        raise Error(
            f"{weights} lacks {format_names(unexpected)}, built on the meta device. Give the weights of this model"
            + (", or init= for what is new in it." if sources else ".")
        )
    if missing and not has_init:
        warnings.warn(f"{weights} lacks {format_names(k.name for k in missing)}: they start afresh.", stacklevel=5)
    if kept_names := [kept.name for kept in sources if not kept.blank]:
        warnings.warn(
            f"{format_names(kept_names)} will keep their values, and not get those in {weights}, as they are not on "
            "the meta device.",
            stacklevel=5,
        )
