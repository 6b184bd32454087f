"""The terms of a loss: its sums and means over samples, weighted so that a batch's parts add up to the whole.

A part of n samples, of a batch of N, has a sum S of c terms where the batch has C. Its loss is weighted by c / C. That
is right for a mean, and for several whose counts are in proportion. A plain sum is first multiplied by N / n. Where
that won't do, a sum becomes the whole batch's: it has the value ΣS, and the gradient of S · N / n.

`Watch` sees those calls, and the path that the loss takes. It stays out of the model's repeated blocks, which make
nearly all calls, so it costs next to nothing.
"""

import contextlib
import functools
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from types import CodeType, FrameType, MethodWrapperType
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oddfleet import torch_compat
from oddfleet.accelerator import float64_device, widest_float
from oddfleet.comm.collectives import summed
from oddfleet.config.errors import NeedsTotals, Replan, UnsafeSplit
from oddfleet.data.batch import Batch
from oddfleet.data.coupling import Sharing
from oddfleet.data.loss import Loss, as_loss
from oddfleet.data.modes import generator_states, with_forwards
from oddfleet.data.splitting import SAMPLES, Attributes, Level, Site, Splitting
from oddfleet.data.stats import StepStats

_SUMS = {torch.sum, Tensor.sum, torch.nansum, Tensor.nansum, torch.count_nonzero, Tensor.count_nonzero}
_MEANS = {torch.mean, Tensor.mean}
_CLASS_LOSSES = {F.cross_entropy, F.nll_loss}
_ROW_LOSSES = {
    *(F.cosine_embedding_loss, F.triplet_margin_loss, F.triplet_margin_with_distance_loss, F.multi_margin_loss),
    *(F.multilabel_margin_loss, F.multilabel_soft_margin_loss),
}
_ELEMENT_LOSSES = {
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss, F.gaussian_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.soft_margin_loss, F.hinge_embedding_loss),
    F.margin_ranking_loss,
}
_REDUCTIONS = {*_SUMS, *_MEANS, *_CLASS_LOSSES, *_ROW_LOSSES, *_ELEMENT_LOSSES, F.ctc_loss}


class Reduction(NamedTuple):
    """One call of a function of torch that sums or averages."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def kind(self) -> Literal["sum", "mean", "weighted mean"]:
        """The count of a weighted one follows the values of its labels or weights, and not just their shape."""
        if self.function in _SUMS or self.kwargs.get("reduction") == "sum":
            return "sum"
        has_indices = self.function in _CLASS_LOSSES and not self.args[1].is_floating_point()
        has_weights = self.function in (F.mse_loss, F.l1_loss) and self.kwargs.get("weight") is not None
        return "weighted mean" if has_indices or has_weights else "mean"

    def terms(self, result: Tensor) -> Tensor | float:
        """What a mean divides by, up to a constant factor. A sum is its own count."""
        if self.kind == "sum":
            return result.detach()
        if self.kind == "weighted mean":
            return self._total_weight()
        if self.function is F.ctc_loss:
            return len(self.args[3])
        if self.function in _ROW_LOSSES or self.kwargs.get("reduction") == "batchmean":
            return len(self.args[0])
        elements: int = self.args[0].numel()
        return elements / max(result.numel(), 1)

    def sum(self, result: Tensor) -> Tensor:
        """Of a mean's terms, and not NaN where there are none."""
        if self.kind == "weighted mean":
            return self.function(*self.args, **self.kwargs | {"reduction": "sum"})
        terms = self.terms(result)
        return result * terms if terms else self.args[0].sum() + torch.zeros_like(result)

    def _total_weight(self) -> Tensor:
        weight: Tensor | None = self.kwargs.get("weight")
        if weight is not None and self.function not in _CLASS_LOSSES:
            return weight.detach().sum()
        labelled: Tensor = self.args[1] != self.kwargs["ignore_index"]
        return labelled.sum() if weight is None else (weight.detach()[self.args[1] * labelled] * labelled).sum()


def reduction_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reduction | None:
    is_legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    if function in _REDUCTIONS and args and kwargs.get("reduction") != "none" and not is_legacy:
        return Reduction(function, args, kwargs)
    return None


# Whose code a frame runs. Torch's frames are looked through, and what oddfleet does by itself is no term of the loss.

_WITH_LOSSES = ("oddfleet.recipes", "oddfleet.tools", "oddfleet.nn", "oddfleet.hf", "oddfleet.data.loss")
_owners: dict[int, tuple[str, CodeType]] = {}  # The code is held, so that its id stays its own.


def _owner(frame: FrameType) -> str:
    code = frame.f_code
    if id(code) not in _owners:
        module = frame.f_globals.get("__name__") or ""
        package = module.partition(".")[0]
        owner = "oddfleet" if package == "oddfleet" and not module.startswith(_WITH_LOSSES) else "user"
        if package in ("torch", "contextlib") or code.co_name in ("__torch_function__", "_block"):
            owner = "torch"
        _owners[id(code)] = owner, code
    return _owners[id(code)][0]


@functools.cache
def _place(code_id: int, offset: int) -> int:
    """A number for the expression at that instruction. Once Python has warmed up, a call runs at another one."""
    code = _owners[code_id][1]
    return hash((code_id, *(x or 0 for x in next(itertools.islice(code.co_positions(), offset // 2, None)))))


class ModelOutline(NamedTuple):
    blocks: Collection[nn.Module]
    """Those that a watch stays out of: the repeated ones, and what is compiled."""
    parameters: Collection[int]
    """Their ids."""


class Watch(TorchFunctionMode):
    def __init__(self, outline: ModelOutline) -> None:
        super().__init__()
        self.path: set[Hashable] = set()
        """The places that have called torch, and the parameters from outside the model that they have used."""
        self.sizes: set[tuple[type, int]] = set()
        """For each kind of block, how many nodes it has added to autograd's graph."""
        self.in_blocks = 0
        self._outline = outline
        self._calls = Counter[int]()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        calls: dict[nn.Module, Callable[..., Any]] = {}
        for block in self._outline.blocks:  # Around what is compiled, and never inside it.
            call = vars(block).get(torch_compat.COMPILED_CALL)
            (calls if call else forwards)[block] = functools.partial(self._block, type(block), call or block.forward)
        with with_forwards(forwards), with_forwards(calls, torch_compat.COMPILED_CALL), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or type(func) is MethodWrapperType:  # Such as `x.shape`.
            return func(*args, **kwargs)
        caller = frame = sys._getframe(1)
        is_ours = False
        while (owner := _owner(frame)) != "user" and frame.f_back:
            is_ours |= owner == "oddfleet"
            frame = frame.f_back
        reduction = None if is_ours else reduction_of(func, args, kwargs)
        site = None
        if not (self.in_blocks or is_ours):
            place = _place(id(frame.f_code), frame.f_lasti)
            self.path.add((place, func if frame is caller else None))
            for argument in args:
                if type(argument) is nn.Parameter and id(argument) not in self._outline.parameters:
                    self.path.add((id(argument), argument.requires_grad))
            if reduction:
                self._calls[place] += 1
                site = place, self._calls[place]
                self.path.add((site, reduction.kind))
        return self.call(frame, site, reduction, functools.partial(func, *args, **kwargs))

    def call(self, frame: FrameType, site: Site | None, reduction: Reduction | None, run: Any) -> Any:
        """Make one call of torch. Inside a block, a reduction has no site."""
        return run()

    def stepping_aside(self) -> contextlib.AbstractContextManager[object]:
        return torch_compat.without_function_mode(self)

    def _block(self, kind: type, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = torch_compat.autograd_nodes_so_far()
        self.in_blocks += 1
        try:
            with self.stepping_aside():
                return forward(*args, **kwargs)
        finally:
            self.in_blocks -= 1
            self.sizes.add((kind, torch_compat.autograd_nodes_so_far() - before))


IMBALANCE = "\0 imbalance"
"""A metric that is above 0 if a part's counts are out of proportion. As a metric it gets through any layout."""
TOTAL = "\0 total "
"""So do a first pass's sums, element by element."""
UNCHECKED = "\0 unchecked "
"""Begins the name of a metric that is known to be a mean, and may be all rounding, as a reward is at first."""
_OUT_OF_ORDER = "the loss takes some of its sums for some samples only"


def totals_of(rank_stats: Sequence[StepStats]) -> Tensor:
    """From all ranks' statistics of a first pass."""
    names = dict.fromkeys(name for stats in rank_stats for name in stats.metrics)
    sums = [math.fsum(stats.metrics[name][0] for stats in rank_stats if name in stats.metrics) for name in names]
    return torch.tensor(sums, dtype=torch.float64, device="cpu")


class Pass(NamedTuple):
    """A call of the loss, with enough to repeat it."""

    samples: range
    generators: dict[str, Any]
    path: frozenset[Hashable]
    sizes: frozenset[tuple[type, int]]


class Terms:
    """Calls a loss on the parts of one batch, as its `Splitting` says."""

    def __init__(self, splitting: Splitting, outline: ModelOutline, batch: Batch, device: torch.device) -> None:
        self.seed: int | None = None
        """In training, one that all ranks have for this batch."""
        self.splitting = splitting
        self.outline = outline
        self.batch = batch.using(splitting.collation)
        self.samples = batch.samples
        """Those of which the loss is one: fewer, where replicas step apart."""
        self.passes: list[Pass] = []
        self.latest: Pass | None = None
        """Also if it has raised."""
        self.peers: Sharing | None = None
        """The ranks that run their only microbatch now, and so can add their sums up as they come."""
        self.totals: Tensor | None = None
        """Or else all sums, flat, from a first pass."""
        self.is_imbalanced = False
        self.purpose: Literal["step", "first pass", "dry run"] = "step"
        self.device = device
        self._numbers = splitting.effects.numbers()

    def __call__(self, loss: Callable[[], Any], samples: range) -> Any:
        effects = self.splitting.effects
        effects.set_numbers(self._numbers)  # However many parts there are, a counter moves once.
        with contextlib.ExitStack() as undo:
            if self.purpose != "step":
                undo.callback(effects.saved())
                undo.callback(Attributes(effects.holders).restore)
            if not self.splitting.is_watched:
                return loss()
            part = _Part(self, len(samples))
            self.latest = Pass(samples, generator_states(self.device), frozenset(), frozenset())
            try:
                with part.watching():
                    answer = loss()
            finally:  # A stage without a graph ends the call early.
                self.passes.append(self.latest._replace(path=frozenset(part.path), sizes=frozenset(part.sizes)))
        is_weighted = self.splitting.counts or self.splitting.level == Level.TOTALS
        return part.weighted(as_loss(answer)) if is_weighted else answer

    @property
    def is_adding_up(self) -> bool:
        """Whether sums over the whole batch are to be had from the peers as the loss runs."""
        return self.totals is None and self.purpose == "step"

    @contextlib.contextmanager
    def used_for(self, purpose: Literal["first pass", "dry run"]) -> Iterator[None]:
        before = self.purpose
        self.purpose = purpose
        try:
            yield
        finally:
            self.purpose = before
            self.passes = []


class _Part(Watch):
    def __init__(self, terms: Terms, samples: int) -> None:
        super().__init__(terms.outline)
        self._terms = terms
        self._splitting = terms.splitting
        self._samples = samples
        self._scale = terms.samples / samples
        self._counts: dict[Site, Tensor | float] = {SAMPLES: samples}
        self._coming = list(terms.splitting.totals)
        self._own_sums: list[Tensor] = []

    def call(self, frame: FrameType, site: Site | None, reduction: Reduction | None, run: Any) -> Any:
        result = run()
        if site is None or reduction is None:
            return result
        if site in self._splitting.counts:
            self._counts[site] = reduction.terms(result)
        if site in self._splitting.sums and self._scale != 1:
            return result * self._scale
        if site not in self._splitting.totals:
            return result
        if not self._coming or self._coming.pop(0) != site:
            self._refuse()
        if reduction.kind == "sum":
            return self._total(result)
        terms = torch.as_tensor(reduction.terms(result), dtype=widest_float(result.device), device=result.device)
        joined = self._total(torch.cat([reduction.sum(result).flatten().to(terms.dtype), terms[None]]))
        return (joined[:-1] / joined[-1].detach()).view(result.shape).to(result.dtype)

    def weighted(self, loss: Loss) -> Loss:
        """With the part's weight as its count."""
        ratios = self._splitting.counts
        count = self._counts.get(next(iter(ratios), SAMPLES), 0) if loss.count is None else loss.count
        if self._splitting.level == Level.TOTALS:
            return self._with_totals(loss, count)
        others = list(ratios)[loss.count is None :]
        if not others or self._scale == 1:
            return loss._replace(count=count)
        gaps: list[Any] = [abs(self._counts.get(site, 0) - ratios[site] * count) for site in others]
        imbalance = sum(gap > 1e-6 * count for gap in gaps)
        return loss._replace(count=count, metrics={**(loss.metrics or {}), IMBALANCE: imbalance * 1.0})

    def _with_totals(self, loss: Loss, count: Tensor | float) -> Loss:
        if self._coming:
            self._refuse()
        if loss.count is not None or self._splitting.counts:
            device = self._terms.device
            total = self._total(torch.as_tensor(count, device=device).detach().to(widest_float(device)))
            if loss.count is None:  # Other terms may have a count where this one has none.
                total = torch.where((total == 0) & loss.mean.detach().isfinite(), 1, total)
            count = total / self._scale
        if self._terms.purpose != "first pass":
            return loss._replace(count=count)
        means = torch.cat(self._own_sums or [torch.zeros(1)]) / self._samples
        return Loss(loss.mean, None, {f"{TOTAL}{place}": mean for place, mean in enumerate(means.unbind())})

    def _total(self, sums: Tensor) -> Tensor:
        terms = self._terms
        own = sums.detach().flatten().to(widest_float(sums.device))
        first = sum(map(len, self._own_sums))
        self._own_sums.append(own)
        if terms.purpose != "step":
            return sums
        if terms.totals is not None:
            total = terms.totals[first : first + len(own)]
        elif terms.peers:  # Each of them is at the same sum.
            wide = (torch.zeros_like(own) if terms.peers.is_dummy else own).to(float64_device(own.device))
            total = summed(terms.peers.group, "a sum in the loss", wide.double())
        elif self._scale == 1:
            return sums
        else:
            raise Replan(NeedsTotals())
        total = (total if sums.is_floating_point() else total.round()).to(sums.dtype).to(sums.device).view(sums.shape)
        return total + (sums - sums.detach()) * self._scale if sums.requires_grad else total

    def _refuse(self) -> None:
        if self._terms.purpose != "dry run":
            raise Replan(UnsafeSplit(Level.CALLS, _OUT_OF_ORDER))
