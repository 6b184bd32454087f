"""What a step of the `experts` layout takes: the dense rest as under `data`, and four trips of tokens a layer."""

import numpy
import torch

from oddfleet.config.errors import Error
from oddfleet.config.options import Experts
from oddfleet.config.shares import normalise
from oddfleet.data.trees import leaves
from oddfleet.layouts.cost_model import Estimate, Estimator, Situation, Subject, no_room
from oddfleet.layouts.data.layout import last_backward_seconds
from oddfleet.layouts.experts.layers import Layer, NoExperts, find_layers

_UNHIDDEN = 0.7  # Of the tokens' time on the link. A rank serves its own tokens meanwhile.
_MOST_OF_THE_WORK = 0.9


class ExpertsEstimator(Estimator):
    doubt = 0.04

    def __init__(self, subject: Subject) -> None:
        try:
            self._layers = find_layers(subject.model)
        except NoExperts:
            raise Error("The model has no experts.") from None
        parts = {part.name: part.parameter for layer in self._layers for part in layer.parts}
        trained = parts.keys() & subject.sizes.trained
        if trained:
            subject.require_cut("elements" if any(layer.fused for layer in self._layers) else "tensors")
        self._stored_bytes = sum(subject.sizes.stored_bytes[name] for name in parts)
        self._gradient_bytes = sum(parts[name].nbytes for name in trained)
        self._choices = [_choices(subject, layer) for layer in self._layers]
        self._tokens = _tokens_in_a_sample(subject)
        self._token_bytes = [_token_bytes(layer, subject.objective.autocast_dtype) for layer in self._layers]

    def estimate(self, options: Experts, situation: Situation) -> Estimate:
        demands = situation.demands
        size = situation.size // options.replicas
        paces = situation.paces
        dense_bytes = demands.stored_bytes - self._stored_bytes
        free = [min(situation.room_bytes[place::size]) - dense_bytes - situation.sample_bytes for place in range(size)]
        if min(free) < 0 or sum(free) < self._stored_bytes:
            raise no_room(dense_bytes + self._stored_bytes / size + situation.sample_bytes, min(situation.room_bytes))
        speeds = [1 / max(pace.sample_seconds for pace in paces[place::size]) for place in range(size)]
        seats = _seats(speeds, [each / (self._stored_bytes or 1) for each in free])

        met = sum(k * sum(layer.work) / len(layer.work) for k, layer in zip(self._choices, self._layers, strict=True))
        theirs = min(_MOST_OF_THE_WORK, 6 * met * self._tokens / (demands.flops or 1))  # The experts' part of the work.
        served = theirs * demands.samples / options.replicas
        serving = [
            seat * served * pace.sample_seconds for seat, pace in zip(seats * options.replicas, paces, strict=True)
        ]
        experts_part = self._gradient_bytes / (demands.gradient_bytes or 1)
        dense = situation.syncing(situation.size, 1 - experts_part)
        across = situation.syncing(options.replicas)
        leads = [
            pace.update_seconds * (1 - experts_part * (1 - seat)) + own
            for pace, seat, own in zip(paces, seats * options.replicas, dense.own_seconds, strict=True)
        ]
        held = [dense_bytes + seat * self._stored_bytes for seat in seats] * options.replicas
        dealt = situation.deal_samples(leads, held, 1 - theirs)

        network = situation.network.among(range(size))
        shares = normalise([samples + 1e-9 for samples in dealt.samples[:size]])
        tokens = self._tokens * demands.samples / options.replicas
        link_seconds = 0.0
        copying = 0.0
        for k, token_bytes in zip(self._choices, self._token_bytes, strict=True):
            sent = tokens * token_bytes * numpy.outer(shares, 1 - (1 - numpy.array(seats)) ** k)
            link_seconds += 4 * (
                _UNHIDDEN * network.dealing_seconds(sent, "all_to_all") + 2 * float(network.latency_seconds.max())
            )
            copying += 8 * float(sent.sum() - sent.trace()) / size * max(pace.byte_seconds for pace in paces)
        seconds = max(dealt.seconds) + max(serving) + link_seconds + copying
        seconds += dense.exposed_seconds(seconds, last_backward_seconds(situation, dealt), demands.arrivals)
        return Estimate(
            options,
            normalise(dealt.samples),
            seconds + experts_part * max(seats) * across.link_seconds,
            [own + each for own, each in zip(dealt.seconds, serving, strict=True)],
            [own + each for own, each in zip(held, dealt.activation_bytes, strict=True)],
            "the tokens' trips to their experts",
            details=f"Experts by rank: {', '.join(f'{seat:.0%}' for seat in seats)}",
        )


def _seats(speeds: list[float], most: list[float]) -> list[float]:
    """Each rank's part of the experts: by its speed, as far as its memory allows."""
    seats = [0.0] * len(speeds)
    left = 1.0
    speed_left = sum(speeds)
    for rank in sorted(range(len(speeds)), key=lambda rank: most[rank] / speeds[rank]):
        seats[rank] = min(most[rank], left * speeds[rank] / speed_left)
        left = left - seats[rank]
        speed_left = speed_left - speeds[rank]
    return seats


def _choices(subject: Subject, layer: Layer) -> int:
    """The experts that a token goes to."""
    router = subject.model.get_submodule(layer.name.rpartition(".")[0])
    known = (getattr(router, "k", None), getattr(getattr(layer.module, "config", None), "num_experts_per_tok", None))
    return next((k for k in known if isinstance(k, int)), min(2, len(layer.experts)))


def _tokens_in_a_sample(subject: Subject) -> int:
    """Ids are tokens, and so are the vectors of a tensor of floats."""
    sample = subject.batch.take(subject.batch.first(1), torch.device("cpu"), copy=False)
    tensors = [leaf for _, leaf in leaves(sample, "") if isinstance(leaf, torch.Tensor) and leaf.dim()]
    return max((x.shape[:-1] if x.is_floating_point() else x.shape).numel() for x in tensors)


def _token_bytes(layer: Layer, autocast_dtype: torch.dtype | None) -> int:
    """A token's width is taken to be the least that every matrix of an expert has."""
    matrices = [part.parameter for part in layer.experts[0].values() if part.parameter.dim() > 1 + layer.fused]
    common = set.intersection(*(set(matrix.shape[-2:]) for matrix in matrices)) if matrices else set()
    width = getattr(layer.module, "out_width", None) or min(common, default=1)
    return width * (autocast_dtype or (matrices[0].dtype if matrices else torch.float32)).itemsize
