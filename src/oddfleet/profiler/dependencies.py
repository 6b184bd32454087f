"""Following each sample through the operators that run, to prove that none affects another's result.

Every element of a tensor that comes from the batch has an owner: the number of its sample, or 0. The owners lie in a
shadow of the tensor's memory, so views and changes in place need no rule. An operator that brings two owners together
in one element has mixed them. That follows from shapes and indices alone, so no value can hide it.

A tensor also has tags, which it hands on to whatever is computed from it.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.data.trees import tensors_in
from oddfleet.torch_compat import BareDispatchMode

aten = torch.ops.aten
_OWNERS = 13  # More samples share their numbers.


class Tag(NamedTuple):
    kind: Literal["mixed", "doubtful", "loose", "ragged", "term", "numerator", "divisor", "bent"]
    """
    mixed       Samples have met. `about` says where.
    doubtful    An operator has no rule, or the order of the elements follows other samples.
    loose       It comes from the samples, but its owners don't tell from how many.
    ragged      Its shape follows the samples' values.
    term        It is linear in the sum or mean over samples at the site `about`.
    numerator   The same, but divided by a count, which is the `divisor`.
    bent        It follows that site in any other way.
    """
    about: Any = None


LOOSE = Tag("loose")
RAGGED = Tag("ragged")
OF_SITES = ("term", "numerator", "divisor", "bent")


@dataclass
class _Shadow:
    owners: Tensor | None
    """One for each element of the storage."""
    element_bytes: int
    tags: frozenset[Tag]


class _Mixed(Exception):
    pass


class Dependencies(BareDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.place: Callable[[], Any] = lambda: None
        """Says where the user's code is."""
        self.factors: defaultdict[Hashable, list[float]] = defaultdict(list)
        """Python's numbers by which each site's term has been multiplied or divided."""
        self.sums: dict[Hashable, Tensor] = {}
        """The sites that may be counts, with their values."""
        self.has_inexact_count = False
        """Whether a divisor has been clamped, or raised by a little."""
        self.is_on = True
        self._shadows = weakref.WeakKeyDictionary[Any, _Shadow]()

    def own(self, tensor: Tensor, sample: int | None = None, tags: Iterable[Tag] = ()) -> None:
        """Say that it belongs to one sample, or by default that it has a row for each."""
        with torch_compat.without_dispatch_modes():
            numbers = torch.arange(len(tensor)) if sample is None else torch.tensor([sample])
            owners = (numbers % _OWNERS + 1).to(tensor.device, torch.uint8)
            self._write(tensor, owners.view(-1, *[1] * (tensor.dim() - 1)) if tensor.dim() else owners[0], {*tags})

    def retag(self, tensor: Tensor, tags: Iterable[Tag]) -> None:
        """It has these tags in place of its own, and no owners."""
        self._shadows[_key(tensor)] = _Shadow(None, tensor.element_size(), frozenset(tags))

    def tags(self, tensor: Tensor) -> frozenset[Tag]:
        shadow = self._shadows.get(_key(tensor))
        return shadow.tags if shadow else frozenset()

    def has_owners(self, tensor: Tensor) -> bool:
        shadow = self._shadows.get(_key(tensor))
        return bool(shadow and shadow.owners is not None)

    def is_by_rows(self, tensor: Tensor, rows: int) -> bool:
        """Whether its first dimension goes through so many samples in order, with equally many entries each."""
        if not tensor.dim() or len(tensor) % rows:
            return False
        with torch_compat.without_dispatch_modes():
            owners = self._owners(tensor)
            if owners is None or not owners.numel():
                return True
            own = (torch.arange(rows, device=owners.device) % _OWNERS + 1)[:, None]
            owners = owners.reshape(rows, -1)
            return bool(((owners == own) | (owners == 0)).all())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self.is_on:
            return result
        name = _name(func)
        outs = {argument.name for argument in torch_compat.schema(func).arguments if argument.is_out}
        kwargs = {key: value for key, value in kwargs.items() if key not in outs}  # What they held is of no account.
        inputs = tensors_in([args, list(kwargs.values())])
        if func.is_view or torch.Tag.inplace_view in func.tags or name.startswith("new_") or name == "_unsafe_view":
            return result
        known = [tensor for tensor in inputs if _key(tensor) in self._shadows]
        outputs = tensors_in(result)
        if not known or not outputs:
            return result

        call = dict(zip((argument.name for argument in torch_compat.schema(func).arguments), args, strict=False))
        call |= kwargs
        tags = set[Tag]().union(*map(self.tags, known))
        if name.endswith("_like") or name == "zero":  # Only its shape counts.
            tags &= {LOOSE, RAGGED}
        owned = [tensor for tensor in known if self.has_owners(tensor)]
        if any(tag.kind in OF_SITES for tag in tags):
            tags = self._through_sums(name, args, tags, is_fed_back=bool(owned) or LOOSE in tags)
        owners: Sequence[Tensor | None] = [None] * len(outputs)
        if owned and not any(tag.kind == "mixed" for tag in tags):
            try:
                owners = self._follow(func, name, call, owned, outputs, tags)
            except _Mixed:
                tags.add(Tag("mixed", self.place()))
        for output, each in zip(outputs, owners, strict=True):
            self._write(output, each, tags)
        return result

    # Sums over samples, and what the loss makes of them.

    def _through_sums(self, name: str, args: Any, tags: set[Tag], is_fed_back: bool) -> set[Tag]:
        if is_fed_back:
            return tags | {Tag("mixed", self.place())}
        of_sites = [
            {t for t in self.tags(x) if t.kind in OF_SITES} if isinstance(x, Tensor) else set() for x in args[:2]
        ]
        others = {tag for tag in tags if tag.kind not in OF_SITES}
        if name in ("mul", "div") and (not of_sites[1] or (name == "mul" and not of_sites[0])):
            factor = args[0] if of_sites[1] else args[1]
            if not isinstance(factor, Tensor) or (factor.numel() == 1 and not factor.requires_grad):
                for tag in of_sites[0] | of_sites[1]:
                    self.factors[tag.about].append(float(factor))
            return tags
        if name == "div" and self._is_a_count(args[1], of_sites[1]) and all(t.kind == "term" for t in of_sites[0]):
            divisor = Tag("divisor", next(iter(of_sites[1])).about)
            if of_sites[0] and all(tag.about in self.sums for tag in of_sites[0]):
                return others | {divisor, *(Tag("numerator", tag.about) for tag in of_sites[0])}
        if name in _LINEAR:
            return tags
        return others | {Tag("bent", tag.about) for tag in tags - others}

    def _is_a_count(self, tensor: Tensor, tags: set[Tag]) -> bool:
        (kind, site), *more = tags
        if more or site not in self.sums or tensor.requires_grad or tensor.numel() > 1:
            return False
        self.has_inexact_count |= kind != "term" or float(tensor) != float(self.sums[site])
        return True

    # The owners of an operator's results.

    def _follow(
        self, func: Any, name: str, call: dict[str, Any], owned: list[Tensor], outputs: list[Tensor], tags: set[Tag]
    ) -> list[Tensor | None]:
        if torch.Tag.dynamic_output_shape in func.tags and (name != "index" or _has_mask(call["indices"])):
            tags |= {LOOSE, RAGGED}  # It may leave any number of samples, one or none too.
        if name == "sort" and owned[0].is_floating_point():  # A ranking, which a few samples may pass by luck.
            _along(self._or_none(owned[0]), [call.get("dim", -1)])
        elif name == "sort":  # Such as tokens by their experts. What becomes of that order, only a comparison shows.
            tags.add(Tag("doubtful", self.place()))
        try:
            owners = self._by_rule(func, name, call, owned, outputs)
            if owners is not None:
                return [
                    owners.broadcast_to(x.shape) if x.dim() >= owners.dim() and _fits(owners, x) else None
                    for x in outputs
                ]
        except (RuntimeError, IndexError, KeyError, TypeError, ValueError):  # An overload that the rule doesn't know.
            pass
        tags.add(Tag("doubtful", self.place()))
        guesses = [_guessed(self._or_none(owned[0]), output) for output in outputs]
        if any(guess is None for guess in guesses):
            tags.add(LOOSE)
        return guesses

    def _by_rule(
        self, func: Any, name: str, call: dict[str, Any], owned: list[Tensor], outputs: list[Tensor]
    ) -> Tensor | None:
        """Those of the first result. They broadcast to it, and to the others that have an element for each of its."""
        of = self._or_none
        first = next(iter(call.values()))
        output = outputs[0]
        if name == "copy":
            return of(call["src"])
        if name == "gemm_4bit" and all(tensor is first for tensor in owned):  # bitsandbytes' linear layer.
            return _along(of(first), [-1])
        if name == "int8_vectorwise_quant" and call.get("threshold"):  # It picks outliers among all rows.
            return _along(of(first), range(first.dim()))
        if name in _PRODUCTS:
            *added, left, right = [value for value in call.values() if isinstance(value, Tensor)]
            if right.dim() == 1:
                return _merged([*map(of, added), _along(_merged([of(left), of(right)]), [-1]).squeeze(-1)])
            return _merged([*map(of, added), _along(of(left), [-1]), _along(of(right), [-2])])
        if name in _MOVING:
            return self._moved(func, name, call)
        if name in _SCATTERING:
            return self._scattered(name, call)
        if name == "sort":
            return of(first).gather(call.get("dim", -1), outputs[1])
        if name == "nonzero":
            return of(first)[first != 0][:, None]
        if name == "embedding":
            if call.get("scale_grad_by_freq"):
                _along(of(call["indices"]), None)
            return _merged([of(first)[call["indices"]], of(call["indices"])[..., None]])
        if "batch_norm" in name and "backward" not in name:
            if not call.get("training", "no_training" not in name):
                return of(first)
            return _along(of(first), [0, *range(2, first.dim())])
        if "normalized_shape" in call:
            return _along(of(first), range(-len(call["normalized_shape"]), 0))
        if name.startswith("nll_loss") and "forward" in name:
            terms = _merged([_along(of(first), [min(1, first.dim() - 1)]).squeeze(1), of(call["target"])])
            return _along(terms, None).reshape(()) if call["reduction"] else terms
        if name == "_ctc_loss":
            return _along(of(first), [0, 2]).flatten()
        if torch.Tag.pointwise in func.tags or name in _POINTWISE or name.endswith("_like"):
            return _merged(map(of, owned))
        if any(word in name for word in _BATCH_FIRST) and all(len(x) in (1, len(output)) for x in owned):
            rows = _merged(_along(of(x), range(1, x.dim())).flatten() for x in owned)
            return rows.view(-1, *[1] * (output.dim() - 1))
        if "dim" in call and call["dim"] not in (None, []) and len({x.shape for x in owned}) == 1:
            dims = call["dim"] if isinstance(call["dim"], list) else [call["dim"]]
            owners = _along(_merged(map(of, owned)), dims)
            return owners if owners.dim() == output.dim() else owners.squeeze(dims)
        if name in _ALONG_THE_LAST:
            owners = _along(of(first), [-1])
            return owners if owners.dim() == output.dim() else None
        if output.numel() == 1:
            return _merged(_along(of(x), None).reshape(()) for x in owned)
        if _has_argument(func, "reduction"):
            return _merged(map(of, owned))
        return None

    def _moved(self, func: Any, name: str, call: dict[str, Any]) -> Tensor:
        """The operator itself moves the owners. What it picks also depends on whoever owns the index."""
        of = self._or_none
        (key, first), *_ = call.items()
        shadows = [of(x) for x in first] if isinstance(first, list) else of(first)
        changes = {key: shadows, **({"value": 0} if "value" in call else {})}
        if name == "cat":  # It passes over empty tensors of any shape.
            changes[key] = [shadow for shadow in shadows if shadow.numel()]
        moved: Tensor = func(*(call | changes).values())
        if name == "gather":
            return _merged([moved, of(call["index"])])
        if name == "index_select":
            return _merged([moved, _spread(of(call["index"]), call["dim"], moved.dim())])
        if name == "masked_select":
            return _merged([moved, of(call["mask"]).broadcast_to(first.shape)[call["mask"].broadcast_to(first.shape)]])
        if name == "index":
            return _merged([moved, self._of_indices(call["indices"], moved.dim())])
        return moved

    def _of_indices(self, indices: Sequence[Tensor | None], dimensions: int) -> Tensor:
        """Their owners, in the place that indexing gives their dimensions."""
        places = [place for place, index in enumerate(indices) if index is not None]
        given = [index for index in indices if index is not None]
        owners = _merged(self._or_none(x)[x] if x.dtype == torch.bool else self._or_none(x) for x in given)
        first = places[0] if places[-1] - places[0] == len(places) - 1 else 0
        return owners.reshape(*[1] * first, *owners.shape, *[1] * (dimensions - first - owners.dim()))

    def _scattered(self, name: str, call: dict[str, Any]) -> Tensor:
        """Many elements may land on one. Their owners are all the same just if count · Σ owner² = (Σ owner)²."""
        of = self._or_none
        target = call["self"]
        source: Any = next((call[key] for key in ("src", "source", "values") if key in call), None)
        zeros = functools.partial(torch.zeros, target.shape, dtype=torch.float32, device=target.device)
        if name == "masked_scatter":
            return _merged([of(target), of(call["mask"]), zeros().byte().masked_scatter(call["mask"], of(source))])
        if "index_put" in name:
            picked = aten.index(of(target), call["indices"])
            landing = _merged([of(source), self._of_indices(call["indices"], picked.dim()).to(target.device)])
            add = functools.partial(aten.index_put, zeros(), call["indices"], accumulate=True)
            landing = landing.broadcast_to(picked.shape)
        elif "scatter" in name:
            index = call["index"]
            landing = of(index) if source is None else _merged([of(index), of(source)[tuple(map(slice, index.shape))]])
            add = functools.partial(torch.scatter_add, zeros(), call["dim"], index)
        else:
            landing = _merged([of(source), _spread(of(call["index"]), call["dim"], source.dim())])
            add = functools.partial(torch.index_add, zeros(), call["dim"], call["index"])
        owners = landing.float()
        count, total, squares = add(owners.sign()), add(owners), add(owners**2)
        if not torch.allclose(count * squares, total**2, rtol=1e-6, atol=0):
            raise _Mixed
        landed = (total / count.clamp(min=1)).round().byte()
        adds = name.endswith(("_add", "_reduce")) or call.get("accumulate") or call.get("reduce")
        # What the target held is of no account if all of it is replaced, as when sorted tokens are put back.
        return landed if not adds and count.all() else _merged([of(target), landed])

    def _owners(self, tensor: Tensor) -> Tensor | None:
        shadow = self._shadows.get(_key(tensor))
        if shadow is None or shadow.owners is None:
            return None
        if shadow.element_bytes == tensor.element_size():
            return shadow.owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        # A view in another dtype, such as complex numbers as pairs.
        by_bytes = shadow.owners.repeat_interleave(shadow.element_bytes)[:: tensor.element_size()].contiguous()
        return by_bytes.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _or_none(self, tensor: Tensor) -> Tensor:
        """Its owners, which are 0 if it has none."""
        owners = self._owners(tensor)
        return (
            torch.zeros((), dtype=torch.uint8, device=tensor.device).expand(tensor.shape) if owners is None else owners
        )

    def _write(self, tensor: Tensor, owners: Tensor | None, tags: set[Tag]) -> None:
        if owners is None and not tags and _key(tensor) not in self._shadows:
            return
        shadow = self._shadows.setdefault(_key(tensor), _Shadow(None, tensor.element_size(), frozenset()))
        shadow.tags |= tags
        if owners is None:
            return
        if not _is_plain(tensor) or shadow.element_bytes != tensor.element_size():
            shadow.tags |= {LOOSE, Tag("doubtful", self.place())}
            return
        if shadow.owners is None:
            elements = tensor.untyped_storage().nbytes() // tensor.element_size()
            shadow.owners = torch.zeros(elements, dtype=torch.uint8, device=tensor.device)
        view = shadow.owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view.copy_(owners.clone() if owners.untyped_storage() is view.untyped_storage() else owners)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LINEAR = _words("add sub rsub neg sum mean stack cat clone copy _to_copy lerp fill")
_PRODUCTS = _words("mm bmm addmm baddbmm mv addmv dot")
_MOVING = _words("cat stack flip roll repeat constant_pad_nd index index_select gather masked_select")
_SCATTERING = _words("scatter scatter_add scatter_reduce index_add index_copy index_put _index_put_impl masked_scatter")
_POINTWISE = _words(
    "_to_copy clone fill zero masked_fill where tril triu native_dropout bernoulli normal uniform exponential rsub "
    "hardswish _prelu_kernel rrelu_with_noise log_sigmoid_forward floor_divide polar complex isin bucketize"
)
_BATCH_FIRST = _words(
    "convolution pool upsample _pad1d _pad2d _pad3d group_norm scaled_dot_product grid_sampler im2col col2im shuffle"
)
_ALONG_THE_LAST = _words("topk multinomial glu")


@functools.cache
def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__).removesuffix("_")


def _has_argument(func: Any, name: str) -> bool:
    return any(argument.name == name for argument in torch_compat.schema(func).arguments)


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _key(tensor: Tensor) -> Any:
    """What a tensor shares with its views."""
    if tensor.is_sparse:
        return torch_compat.sparse_values(tensor).untyped_storage()
    return tensor.untyped_storage() if _is_plain(tensor) else type(tensor)


def _fits(owners: Tensor, tensor: Tensor) -> bool:
    return all(size in (1, full) for size, full in zip(owners.shape[::-1], tensor.shape[::-1], strict=False))


def _merged(each: Iterable[Tensor]) -> Tensor:
    """Of tensors that meet element by element."""
    first, *others = each
    for other in others:
        larger = torch.maximum(first, other.to(first.device))
        smaller = torch.minimum(first, other.to(first.device))
        if (smaller.bool() & (smaller != larger)).any():
            raise _Mixed
        first = larger
    return first


def _along(owners: Tensor, dims: Iterable[int] | None) -> Tensor:
    """Of a tensor whose elements meet along these dimensions, which are left with a size of 1."""
    dims = list(range(owners.dim()) if dims is None else dims)
    if not dims or not owners.dim():
        return owners
    if not owners.numel():
        return owners.sum(dims, keepdim=True).byte()
    largest = owners.amax(dims, keepdim=True)
    smallest = (owners - 1).amin(dims, keepdim=True) + 1  # 0 wraps round, and so counts as the largest.
    if not torch.equal(largest, smallest):
        raise _Mixed
    return largest


def _spread(owners: Tensor, dim: int, dimensions: int) -> Tensor:
    """Those of a vector of indices, along one dimension."""
    return owners.reshape([-1 if each == dim % max(dimensions, 1) else 1 for each in range(dimensions)])


def _guessed(owners: Tensor, output: Tensor) -> Tensor | None:
    """For an operator with no rule: as if it kept the dimension along which the samples lie."""
    for dim, size in enumerate(owners.shape):
        try:
            line = _along(owners, [other for other in range(owners.dim()) if other != dim])
        except _Mixed:
            continue
        places = [
            place for place in (dim, *range(output.dim())) if place < output.dim() and output.shape[place] == size
        ]
        if places:
            return _spread(line, places[0], output.dim()).broadcast_to(output.shape)
    return None
