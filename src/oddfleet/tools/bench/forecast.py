"""A workload as `oddfleet plan` sees it: surveyed on the meta device, and planned for a fleet that need not exist."""

import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from oddfleet.config.errors import Error
from oddfleet.config.fleet import Device, Fleet, find_card
from oddfleet.config.units import format_names
from oddfleet.data.batch import read_batch
from oddfleet.data.loss import Objective
from oddfleet.planner.advice import Advice, Question, advise
from oddfleet.planner.search import PlanOptions, choose_plan
from oddfleet.profiler.survey import Survey, survey_model
from oddfleet.recipes.readers.hub import import_extra
from oddfleet.recipes.tasks.options import TaskOptions
from oddfleet.recipes.tasks.pretrained import add_lora
from oddfleet.state.optimizer import sizes_of
from oddfleet.state.quantized import packed_bytes
from oddfleet.state.update import autocast_dtype
from oddfleet.tools.bench.options import Setup
from oddfleet.tools.bench.own_model import names_own_model
from oddfleet.tools.bench.workload import Logits, Workload, make_workload, place_buffers


def forecast(
    setup: Setup, fleet: Fleet, requested: PlanOptions, lora: int | None = None, quantize: str | None = None
) -> Advice:
    """`lora` is the adapters' rank."""
    workload = make_workload(setup)
    survey = _survey(workload, lora, is_packed=bool(quantize))
    in_bf16 = setup.precision == "bf16" or setup.dtype == "bfloat16"
    dated = [device for device in fleet.devices if in_bf16 and _lacks_bf16(device)]
    devices = (dataclasses.replace(d, half_flops_per_second=None) if d in dated else d for d in fleet.devices)
    question = Question(
        model=setup.model,
        parameters=survey.mark.parameters,
        state_bytes=survey.demands.stored_bytes,
        rows=workload.rows,
        length=workload.length,
        in_16_bits=survey.demands.is_half,
        row_name="rows" if names_own_model(setup.model) else "images",
        caveats=tuple(_caveats(survey, fleet, dated)),
    )
    return advise(
        question,
        dataclasses.replace(fleet, devices=tuple(devices)),
        requested,
        lambda fleet, requested: choose_plan(fleet, survey, requested),
    )


def _survey(workload: Workload, lora: int | None, *, is_packed: bool) -> Survey:
    setup = workload.setup
    cpu = torch.device("cpu")
    whole: Any = workload.model(meta=True)
    place_buffers(whole, cpu)
    matrices: set[Tensor] = set()
    if lora:
        base: Any = whole.model if isinstance(whole, Logits) else None
        if base is None:
            kind = "your own" if workload.own else "a built-in one"
            raise Error(f"--lora is for Hugging Face models, and {setup.model} is {kind}. Omit it.")
        matrices = _quantized_matrices(base) if is_packed else set()
        options = TaskOptions(model=setup.model, lora=lora)
        # peft would import bitsandbytes to look for its layers, which takes seconds, and may fetch a kernel.
        absent: dict[str, Any] = dict.fromkeys(["is_bnb_available", "is_bnb_4bit_available"], lambda: False)
        import_extra("peft", "--lora")
        with torch.device("meta"), mock.patch.multiple("peft.tuners.lora.model", create=True, **absent):
            whole.model = add_lora(base, options, "causal" if base.can_generate() else "masked", [])
    model = whole.model if isinstance(whole, Logits) else whole  # A plan must know the model that users train.
    row = dataclasses.replace(workload, setup=dataclasses.replace(setup, rows=1)).batch(0)
    batch = read_batch(row if workload.own else tuple(part.expand(setup.rows, *part.shape[1:]) for part in row))
    precision = autocast_dtype(None if setup.precision == "none" else setup.precision)
    objective = Objective(model, lambda _, rows: workload.loss(whole, rows), cpu, precision)
    sizes = sizes_of(model, [workload.optimizer(p for p in model.parameters() if p.requires_grad)])
    packed = {name: packed_bytes(p.numel()) for name, p in model.named_parameters() if p in matrices}
    survey = survey_model(
        objective,
        batch,
        sizes._replace(stored_bytes={**sizes.stored_bytes, **packed}),
        may_run=bool(workload.own),
        evaluates=False,
    )
    saved_bytes = sum(sizes.stored_bytes[name] - size_bytes for name, size_bytes in packed.items())
    is_half = survey.demands.is_half or workload.dtype.itemsize == 2
    survey.demands = dataclasses.replace(
        survey.demands, weight_bytes=survey.demands.weight_bytes - saved_bytes, is_half=is_half
    )
    survey.subject.is_packed = is_packed
    return survey


def _quantized_matrices(model: Any) -> set[Tensor]:
    """Those of the linear layers, but for the head's."""
    layers = [module for module in model.base_model.modules() if type(module).__name__ in ("Linear", "Conv1D")]
    return {layer.weight for layer in layers}


def _lacks_bf16(device: Device) -> bool:
    card = find_card(device.name)
    return card is not None and not card.has_bf16


def _caveats(survey: Survey, fleet: Fleet, dated: list[Device]) -> Iterator[str]:
    if survey.is_guess:
        yield "This model's work could not be counted, and is a rough guess from the sizes of its weights."
    if dated:
        names = format_names(dict.fromkeys(device.name for device in dated))
        yield f"There is no fast bf16 on {names}, so the speed of float32 is assumed. fp16 would be faster."
    if survey.demands.is_half and (unknown := [d.name for d in fleet.devices if not d.half_flops_per_second]):
        yield f"The speed in 16 bits is not known of {format_names(dict.fromkeys(unknown))}, so float32's is assumed."
