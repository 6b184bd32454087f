"""Whom a plan is for: a model, and the devices of a fleet."""

from torch import nn

from oddfleet import torch_compat
from oddfleet.comm.group import Group
from oddfleet.probe.fleet import described_device
from oddfleet.spec.plan import ModelMark, Plan, mark_model
from oddfleet.spec.plan_check import check_plan


class Identity:
    def __init__(self, group: Group, model: nn.Module) -> None:
        self.model = mark_of(model)
        self.hardware = tuple(group.exchange("the devices' names", described_device(group.device)))
        self._devices = [f"{member.device} on {member.host}" for member in group.members]

    def check(self, plan: Plan) -> None:
        check_plan(plan, self.model, self._devices, self.hardware)


def mark_of(model: nn.Module) -> ModelMark:
    model = torch_compat.uncompiled_module(model)
    return mark_model(type(model).__name__, {name: p.shape for name, p in model.named_parameters()})
