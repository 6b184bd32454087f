"""Reducers that send every entry in fewer bits, down to its sign."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oddfleet.accelerator import widest_float
from oddfleet.comm.packing import bits_for, from_chunks, in_chunks, pack, unpack
from oddfleet.config.errors import Error
from oddfleet.config.syncs import QSGD, Half, HintQuant, IntSGD, Natural, ReducerOptions, SignNorm
from oddfleet.sync.reducers.base import Codec, Reduced, Reducer, Reduction, round_randomly


class HalfReducer(Reducer):
    """The gradient in 16 bits, summed in 16 bits."""

    error_feedback = False

    def __init__(self, options: Half) -> None:
        self._dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float16

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        most = torch.finfo(self._dtype).max / (2 * step.ranks)  # So that no sum overflows.
        halves = [matrix.clamp(-most, most).to(self._dtype) for matrix in matrices.values()]
        return {
            name: (total.to(matrix.dtype).div_(step.ranks), half)
            for (name, matrix), half, total in zip(matrices.items(), halves, await step.sum(halves), strict=True)
        }


class QSGDCodec(Codec):
    """QSGD: each entry is rounded at random to a multiple of ‖v‖ / s, where v is its chunk. Alistarh et al. 2017."""

    error_feedback = False

    def __init__(self, options: QSGD) -> None:
        self._levels = options.levels
        self._chunk = options.chunk
        self._bits = bits_for(2 * options.levels + 1)

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        chunks = in_chunks(matrix, min(self._chunk, matrix.numel()))
        units = chunks.norm(dim=1, keepdim=True) / self._levels
        steps = round_randomly(chunks / units.where(units > 0, 1), generator).clamp_(-self._levels, self._levels)
        return [pack(steps.add_(self._levels).int(), self._bits), units]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        packed, units = payload
        steps = unpack(packed, self._bits, len(units) * min(self._chunk, like.numel())).view(len(units), -1)
        return from_chunks(steps.to(like.dtype).sub_(self._levels).mul_(units), like)


_TOP = 127


class NaturalCodec(Codec):
    """Natural compression: each entry is rounded at random to one of the two nearest powers of two. Horváth et al.
    2019.

    A byte holds the sign and the exponent, counted down from the matrix's largest. What lies 2¹²⁶ below that is zero.
    """

    error_feedback = False

    def __init__(self, options: Natural) -> None:
        pass

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        # |x| = m · 2ᵉ with m in [½, 1), so it lies a fraction 2m − 1 of the way from 2ᵉ⁻¹ to 2ᵉ.
        mantissas, exponents = matrix.abs().frexp()
        exponents += round_randomly(2 * mantissas - 1, generator).clamp_(0, 1).int() - 1
        largest = matrix.abs().max().frexp().exponent
        codes = (exponents - largest + _TOP).clamp_(0, _TOP) * matrix.sign().int()
        return [codes.to(torch.int8), largest]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        codes, largest = payload
        return (codes.abs().int() + largest - _TOP).to(like.dtype).exp2_().mul_(codes.sign())


_LARGEST_SCALE = 2.0**100  # That of a vanishing gradient would be infinite in float32.


class IntegerReducer(Reducer):
    """Summing gradients as integers: z = clip(round(α g)) and ĝ = Σ z / (W α). The methods differ in their α."""

    error_feedback = False

    def __init__(self, options: HintQuant) -> None:
        self._bits = options.bits
        self._rounding = options.rounding

    def limit(self, step: Reduction) -> int:
        """The most that a rank may send, so that no sum overflows."""
        limit = int(2 ** (self._bits - 1) - 1) // step.ranks
        if not limit:
            raise Error(f"The sum of {step.ranks} ranks doesn't fit in {self._bits} bits. Use bits=32.")
        return limit

    async def largest(self, matrices: dict[str, Tensor], step: Reduction) -> float:
        """The largest magnitude on any rank."""
        own = torch.stack([matrix.abs().max() for matrix in matrices.values()]).max().cpu().double()
        return max(float(value) for (value,) in await step.gather([own]))

    async def sum_scaled(self, matrices: dict[str, Tensor], scale: float, step: Reduction) -> Reduced:
        limit = self.limit(step)
        sizes = [matrix.numel() for matrix in matrices.values()]
        scale = min(scale, _LARGEST_SCALE)
        flat = torch.cat([matrix.view(-1) for matrix in matrices.values()])
        dtype = flat.dtype  # That of the means, which must be alike on devices with and without float64.
        if self._bits == 32:
            flat = flat.to(widest_float(flat.device))
            if flat.dtype != torch.float64:  # float32 would round the limit up, and the sum could overflow.
                limit -= limit % 2 ** max(limit.bit_length() - 24, 0)
        scaled = flat.mul_(scale)
        rounded = round_randomly(scaled, step.own_generator) if self._rounding == "random" else scaled.round_()
        clipped = float((rounded.abs() > limit).sum())
        (total,) = await step.sum([rounded.clamp_(-limit, limit).to(torch.int8 if self._bits == 8 else torch.int32)])

        entries = step.diagnostics.get("integer_entries", 0)  # Of this step's earlier calls.
        fraction = (step.diagnostics.get("clipped_fraction", 0) * entries + clipped) / (entries + len(flat))
        step.diagnostics |= {
            "integer_scale": scale,
            "clipped_fraction": fraction,
            "integer_entries": entries + len(flat),
        }
        means = total.to(dtype).div_(scale * step.ranks).split(sizes)
        sents = rounded.div_(scale).split(sizes)
        return {
            name: (mean.view_as(matrix).to(matrix.dtype), sent.view_as(matrix))
            for (name, matrix), mean, sent in zip(matrices.items(), means, sents, strict=True)
        }


_MEMORY, _EPSILON = 0.9, 1e-16


class IntSGDReducer(IntegerReducer):
    """IntSGD: α = √d / √(2 W (s + ε)), where s ← 0.9 s + 0.1 ‖ĝ‖². The first step is exact. Mishchenko et al. 2022.

    All ranks know s, so they agree on α with no message.
    """

    def __init__(self, options: IntSGD) -> None:
        super().__init__(options)
        self._rescales = options.overflow == "rescale"

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        squares: dict[str, list[float]] = step.state.setdefault("squares", {})  # Each matrix's part of s, and of d.
        if step.state.get("number") != step.number:  # Before this step's first call changes s.
            s, d = (sum(entry[column] for entry in squares.values()) for column in (0, 1))
            step.state |= {"number": step.number, "scale": math.sqrt(d / (2 * step.ranks * (s + _EPSILON))) if s else 0}

        scale = step.state["scale"]
        if not scale or matrices.keys() - squares.keys():
            means = await step.mean(list(matrices.values()))
            reduced = {name: (mean, matrix) for (name, matrix), mean in zip(matrices.items(), means, strict=True)}
        else:
            if self._rescales and (largest := await self.largest(matrices, step)):
                scale = min(scale, self.limit(step) / largest)
            reduced = await self.sum_scaled(matrices, scale, step)

        norms = torch.stack([torch.linalg.vector_norm(mean) for mean, _ in reduced.values()]).tolist()
        for (name, matrix), norm in zip(matrices.items(), norms, strict=True):
            last = squares[name][0] if name in squares else norm**2
            squares[name] = [_MEMORY * last + (1 - _MEMORY) * norm**2, matrix.numel()]
        return reduced


class HintQuantReducer(IntegerReducer):
    """Integers with α = ⌊(2ᵇ⁻¹ − 1) / W⌋ / 2^⌈log₂ max ‖g‖∞⌉, so that nothing is ever clipped. Sapio et al. 2021."""

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        largest = await self.largest(matrices, step) or 1
        return await self.sum_scaled(matrices, self.limit(step) / 2 ** math.ceil(math.log2(largest)), step)


def pack_signs(matrix: Tensor, generator: torch.Generator) -> Tensor:
    """Zeros, such as those of an embedding's unused rows, get a random sign and so don't drift."""
    positive = pack(matrix > 0, 1)
    coins = torch.randint(256, positive.shape, generator=generator, dtype=torch.uint8, device=matrix.device)
    return positive | pack(matrix == 0, 1) & coins


def unpack_signs(packed: Tensor, like: Tensor) -> Tensor:
    return unpack(packed, 1, like.numel()).view(like.shape).to(like.dtype).mul_(2).sub_(1)


class SignReducer(Reducer):
    """signSGD: the mean of the ranks' signs, eight to a byte. Bernstein et al. 2018.

    Signs lose the weight that a rank's count gives its gradient, so it travels beside them. With no rows, it is 0.
    """

    error_feedback = False

    def __init__(self, options: ReducerOptions) -> None:
        pass

    def vote_of(self, step: Reduction) -> float:
        return step.weight

    def count(self, votes: Tensor, step: Reduction) -> Tensor:
        return votes.div_(step.ranks)

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        signs = [pack_signs(matrix, step.own_generator) for matrix in matrices.values()]
        messages = await step.gather([*signs, torch.tensor(self.vote_of(step), device=signs[0].device)])
        reduced = {}
        for index, (name, matrix) in enumerate(matrices.items()):
            votes = torch.zeros_like(matrix)
            for message in messages:
                votes.addcmul_(unpack_signs(message[index], matrix), message[-1])
            reduced[name] = self.count(votes, step), unpack_signs(signs[index], matrix) * self.vote_of(step)
        return reduced


class SignNormCodec(Codec):
    """Signs, times ‖M‖₁ / d. Karimireddy et al. 2019."""

    error_feedback = False  # One scale never catches up with the large entries of a real gradient.

    def __init__(self, options: SignNorm) -> None:
        pass

    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        return [pack_signs(matrix, generator), matrix.abs().mean()]

    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor:
        return unpack_signs(payload[0], like).mul_(payload[1])

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        if not step.weight:  # A rank with no rows abstains, and keeps its residual for later.
            matrices = {name: torch.zeros_like(matrix) for name, matrix in matrices.items()}
        return await super().reduce(matrices, step)


class SignumReducer(SignReducer):
    """Signum: a majority vote on the signs of the ranks' momentum. Idle ranks abstain. Bernstein et al. 2019."""

    def vote_of(self, step: Reduction) -> float:
        return float(step.weight > 0)

    def count(self, votes: Tensor, step: Reduction) -> Tensor:
        return votes.sign_()
