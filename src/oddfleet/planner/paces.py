"""A device's pace for a model that has not run on it: from the work that was counted, and the device's figures."""

from oddfleet.spec.estimate import Demands, Pace
from oddfleet.spec.fleet import Device

_FLOPS_PER_BYTE = {True: 25, False: 4}  # A GPU's and a CPU's, where the speed of the memory is not known.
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
