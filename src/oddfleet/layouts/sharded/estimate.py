"""What a step of the `sharded` layout takes: weights arrive during forward, and gradients leave during backward."""

import contextlib
import dataclasses

import numpy

from oddfleet.layouts.estimating import Estimator, Subject, with_replicas
from oddfleet.layouts.sharded.storage import Needs, storage_shares
from oddfleet.layouts.sharded.units import find_units
from oddfleet.spec.budget import Room
from oddfleet.spec.errors import Error
from oddfleet.spec.estimate import Estimate, Situation
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.sharded import Keep, Sharded
from oddfleet.spec.shares import normalise

_HOST_BYTES_PER_SECOND = 1e10  # Between a GPU and its host's memory, and through the CPU's optimizer.
_HOST_OVER_DEVICE = 4  # The memory that a GPU's host is taken to have for it.
_COPYING = 1.5  # Beside the transport's own work, a message is packed and unpacked.


class ShardedEstimator(Estimator):
    doubt = 0.04

    def __init__(self, subject: Subject) -> None:
        self._subject, self._units = subject, find_units(subject.model, None)

    def variants(self, plain: Sharded, situation: Situation) -> list[LayoutOptions]:
        variants = with_replicas(plain, situation)
        if all(situation.on_gpu) and 2 * situation.demands.stored_bytes > sum(situation.room_bytes):
            variants.append(dataclasses.replace(plain, offload=True))
        return variants

    def estimate(self, options: Sharded, situation: Situation) -> Estimate:
        size = situation.size // options.replicas
        if size > 1:
            self._subject.require_cut("tensors")
        keeps: list[Keep] = ["all", "forward", "none"] if options.keep == "auto" else [options.keep]
        estimates = []
        for keep in keeps[:-1]:
            with contextlib.suppress(Error):
                estimates.append(self._keeping(keep, options, situation))
        estimates.append(self._keeping(keeps[-1], options, situation))
        return min(estimates, key=lambda estimate: estimate.seconds)

    def _keeping(self, keep: Keep, options: Sharded, situation: Situation) -> Estimate:
        demands, size = situation.demands, situation.size // options.replicas
        unit_bytes = [unit.nbytes for unit in self._units if not unit.is_rest]
        rest_bytes = demands.weight_bytes - sum(unit_bytes)
        needs = Needs(demands.stored_bytes, demands.gradient_bytes, unit_bytes, rest_bytes, 0, size)
        rooms = [
            Room(int(room), host_bytes=int(_HOST_OVER_DEVICE * room) if options.offload else None)
            for room in (min(situation.room_bytes[place::size]) for place in range(size))
        ]
        stored = options.storage_shares() or storage_shares(needs, rooms, "none", situation.row_bytes)
        if any(
            room.host_bytes and room.host_bytes < s * needs.stored_bytes for room, s in zip(rooms, stored, strict=True)
        ):
            raise Error("The pieces don't fit the hosts' memory either.")
        held = [
            room.budget_bytes - needs.free_bytes(room, share, keep) for room, share in zip(rooms, stored, strict=True)
        ]

        syncing = situation.syncing(options.replicas, max(stored))
        gathers = 1 + (keep == "none")
        sent_bytes = (gathers * demands.weight_bytes + demands.gradient_bytes) * (size > 1)
        leads = [
            share * (4 * demands.stored_bytes / _HOST_BYTES_PER_SECOND if options.offload else pace.update_seconds)
            + _COPYING * sent_bytes * (1 + share * (size - 2)) * pace.byte_seconds
            + own
            for pace, share, own in zip(situation.paces, stored * options.replicas, syncing.own_seconds, strict=True)
        ]
        dealt = situation.deal_rows(leads, held * options.replicas)
        if keep == "forward" and max(dealt.passes) > 1:
            raise Error("With keep=forward the batch must fit in one pass.")

        network = situation.network.among(range(size))
        seconds_per_byte = network.dealing_seconds(numpy.tile(numpy.array(stored)[:, None], size))
        seconds_per_byte += options.offload * max(stored) / _HOST_BYTES_PER_SECOND
        passes, busiest = max(dealt.passes), max(dealt.seconds)
        gather = demands.weight_bytes * seconds_per_byte / (passes if keep == "all" else 1)
        scatter = demands.gradient_bytes * seconds_per_byte
        # The first unit has nothing to hide behind, nor has the last one's gradient. And a unit that is much larger
        # than the others can't hide behind them.
        edge = (rest_bytes + max(unit_bytes, default=0)) / demands.weight_bytes
        forward, backward = busiest / passes * demands.forward_part, busiest / passes * (1 - demands.forward_part)
        seconds = passes * (
            _side_by_side(forward, gather, edge)
            + _side_by_side(backward, scatter + gather * (keep == "none"), edge)
            + (len(self._units) + 2) * float(network.latency_seconds.max())
        )
        return Estimate(
            options,
            normalise(dealt.rows),
            seconds + syncing.exposed_seconds(seconds, backward, demands.arrivals),
            dealt.seconds,
            [own + each for own, each in zip(held * options.replicas, dealt.activation_bytes, strict=True)],
            "gathering weights and scattering gradients",
            in_parts=passes > 1,
            details=f"{len(self._units)} units, keep={keep}",
        )


def _side_by_side(computing: float, sending: float, exposed: float) -> float:
    return max(computing + exposed * sending, sending + exposed * computing)
