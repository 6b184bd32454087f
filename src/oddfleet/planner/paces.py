"""Each device's pace for a model: from timings, or else from the work that was counted and the device's figures."""

import statistics
from collections.abc import Sequence

from oddfleet.probe.paces import Timing
from oddfleet.spec.estimate import Demands, Pace
from oddfleet.spec.fleet import Device

_FLOPS_PER_BYTE = {True: 25, False: 4}  # A GPU's and a CPU's, where the speed of the memory is not known.
_NOISE = 1.4  # Devices of one kind whose short timings differ by less are taken to be alike.
_OF_A_PROBE = 0.85  # A model's products reach this part of the rate of a square one.
_CALL_SECONDS = 2e-5  # Of an operator, with those of its backward.
_UPDATE_PASSES = 5  # Over all that a parameter stores.
_FLOPS_PER_BYTE_SENT = 25  # What a CPU could have computed in the time that it takes to send or receive a byte.


def is_gpu(device: Device) -> bool:
    return not device.device.startswith("cpu")


def counted_pace(demands: Demands, device: Device) -> Pace:
    speed = (demands.is_half and device.half_flops_per_second) or device.flops_per_second
    rate = device.memory_bytes_per_second or device.flops_per_second / _FLOPS_PER_BYTE[is_gpu(device)]
    if device.memory_bytes_per_second is None:
        speed *= _OF_A_PROBE
    updated_bytes = demands.stored_bytes - (demands.weight_bytes - demands.gradient_bytes)
    return Pace(
        row_seconds=max(demands.flops / speed + demands.moved_bytes / rate, 1e-9),
        pass_seconds=demands.operators * _CALL_SECONDS + (2 * demands.weight_bytes + demands.gradient_bytes) / rate,
        update_seconds=_UPDATE_PASSES * updated_bytes / rate,
        flop_seconds=1 / device.flops_per_second,
        byte_seconds=0 if is_gpu(device) else _FLOPS_PER_BYTE_SENT / device.flops_per_second,
    )


def timed_paces(demands: Demands, devices: Sequence[Device], timings: Sequence[Timing | None]) -> list[Pace]:
    """A few seconds of timing are noisy, so devices of one kind pool theirs. How busy each one is stays its own."""

    def share_seconds(timing: Timing) -> float:
        return timing.pass_seconds + timing.row_seconds * demands.rows / len(devices)

    paces = []
    for device, own in zip(devices, timings, strict=True):
        pace = counted_pace(demands, device)
        if own:
            kin = [
                timing for other, timing in zip(devices, timings, strict=True) if timing and other.name == device.name
            ]
            kin = [timing for timing in kin if 1 / _NOISE < share_seconds(timing) / share_seconds(own) < _NOISE]
            updates = [timing.update_seconds for timing in kin if timing.update_seconds is not None]
            pace = pace._replace(
                row_seconds=own.stretch * statistics.fmean(timing.row_seconds for timing in kin),
                pass_seconds=own.stretch * statistics.fmean(timing.pass_seconds for timing in kin),
                update_seconds=own.stretch * statistics.fmean(updates) if updates else pace.update_seconds,
            )
        paces.append(pace)
    return paces
