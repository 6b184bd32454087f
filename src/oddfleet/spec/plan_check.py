"""Whether a plan was made for this model and this fleet. What a plan doesn't record is not held against it.

Hosts' names don't count: a rented machine has a new one each time, and a described one has a made-up one.
"""

from collections.abc import Sequence

from oddfleet.spec.catalogue import CPU, family, find_card
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import DESCRIBED
from oddfleet.spec.plan import ModelMark, Plan
from oddfleet.spec.text import format_names

_AFRESH = 'Plan again, with layout="auto" or oddfleet plan'


def check_plan(plan: Plan, model: ModelMark, devices: Sequence[str], hardware: Sequence[str] = ()) -> None:
    """`devices` and `hardware` are the present ranks', in the form that a plan has them."""
    subject = f"The plan in {plan.source}" if plan.source else "The plan"
    if plan.model and plan.model.digest != model.digest:
        alike = ", under other names or in other shapes" * (plan.model.parameters == model.parameters)
        raise Error(
            f"{subject} was made for another model: {plan.model}. This one is {model}{alike}. {_AFRESH}, or remove "
            "`model` from the plan to use it all the same."
        )
    if (ranks := len(plan.shares)) != len(devices):
        raise Error(
            f"{subject} was made for another fleet: {_listed(plan.devices, ranks)}. This one has "
            f"{_listed(devices, len(devices))}. {_AFRESH}, or start {ranks} rank{'s' * (ranks > 1)}."
        )
    if difference := _other_device(plan, devices, hardware) or _parted_ranks(plan.devices, devices):
        raise Error(
            f"{subject} was made for another fleet: {difference}. {_AFRESH}, or remove `devices` and `hardware` from "
            "the plan to use it all the same."
        )


def _other_device(plan: Plan, devices: Sequence[str], hardware: Sequence[str]) -> str | None:
    for rank, (then, now) in enumerate(zip(plan.devices, devices, strict=False)):
        if then.startswith("cpu") != now.startswith("cpu"):
            return f"its rank {rank} is {then}, and here that is {now}"
    for rank, (then, now) in enumerate(zip(plan.hardware, hardware, strict=False)):
        if not _is_same_kind(then, now):
            shuffled = sorted(map(family, plan.hardware)) == sorted(map(family, hardware))
            return f"its rank {rank} is {then}, and here that is {now}" + " (the ranks are in another order)" * shuffled
    return None


def _is_same_kind(planned: str, present: str) -> bool:
    if planned.endswith(DESCRIBED) or family(planned) == family(CPU.name):
        return True
    card, found = find_card(planned), find_card(present)
    if card and found:  # Drivers don't always name the memory, but where they do it must be enough.
        return family(planned) == family(present) and ("GB" not in present or found.gigabytes >= card.gigabytes)
    return planned.partition(",")[0] == present.partition(",")[0]  # A CPU's threads follow the comma.


def _parted_ranks(planned: Sequence[str], present: Sequence[str]) -> str | None:
    """A plan counts on fast links within a host. Ranks that have come together do it no harm."""
    first_on: dict[str, int] = {}
    for rank, device in enumerate(planned[: len(present)]):
        first = first_on.setdefault(_host(device), rank)
        if _host(device) and (one := _host(present[first])) != (other := _host(present[rank])):
            return (
                f"its ranks {first} and {rank} share the host {_host(device)}, and here they are on {one} and {other}"
            )
    return None


def _host(device: str) -> str:
    return device.partition(" on ")[2]


def _listed(devices: Sequence[str], ranks: int) -> str:
    return f"{ranks} rank{'s' * (ranks > 1)}" + f" ({format_names(devices)})" * bool(devices)
