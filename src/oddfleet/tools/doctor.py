"""What `oddfleet doctor` runs on every rank: short checks of the devices, the links, each layout and a retry.

A check that fails doesn't end the others. All ranks come to the same findings, and the main rank prints them.
"""

import copy
import importlib.metadata
import os
import platform
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oddfleet import accelerator
from oddfleet.comm.connect import connect
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.fleet import nccl_islands
from oddfleet.config.units import format_bandwidth, format_bytes, format_seconds
from oddfleet.config.version import __version__
from oddfleet.engine.trainer import Trainer
from oddfleet.layouts.base import NAMES
from oddfleet.nn import MoE
from oddfleet.profiler.profiler import probe_fleet
from oddfleet.tools.findings import Finding, as_json, summary

_TIMEOUT_SECONDS = 90
_STEPS, _WIDTH = 3, 32
_TOLERANCE = 2e-3  # Of how far a tensor moved, or of its size. A GPU may round convolutions to TF32.
_SLOW_BYTES_PER_SECOND = 500e6 / 8
_PACKAGES = ("transformers", "peft", "trl", "bitsandbytes", "triton", "ray")
_REPORT_IT = "If that doesn't help, report it with the output of `oddfleet doctor --json`."


def examine() -> Iterator[Finding]:
    try:
        group = connect(_TIMEOUT_SECONDS)
    except Error as error:
        yield Finding("versions", "failed", str(error))
        return
    with group:
        checks: dict[str, Callable[[Group], Finding]] = {
            "versions": _versions,
            "kernels": _kernels,
            "bf16": _bf16,
            "links": _links,
        }
        for name, check in checks.items():
            try:
                with group.call("doctor"):
                    finding = check(group)
            except Exception as error:
                finding = _failure(name, error, group)
            yield finding
    for layout in NAMES:
        yield _training(f"layout {layout}", layout, group, runs_out=False)
    yield _training("retry", "data", group, runs_out=True)


def _versions(group: Group) -> Finding:
    """Ranks that can't work together have been refused by now."""
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name}
    mine = group.members[group.rank]._asdict() | {
        "memory_bytes": accelerator.device_memory(group.device).total_bytes,
        "system": platform.platform(),
        "python": platform.python_version(),
        "oddfleet": __version__,
        "torch": str(torch.__version__),
        "packages": {name: installed[name] for name in _PACKAGES if name in installed},
    }
    del mine["address"], mine["gpu_id"]  # A bug report is public.
    ranks = group.exchange("the versions", mine)
    lines = [
        f"Rank {group.name(rank)}: {each['device']}, {each['name']}, {format_bytes(each['memory_bytes'])}, torch "
        + ", ".join(filter(None, [each["torch"], each["nccl"]]))
        for rank, each in enumerate(ranks)
    ]
    if len({each["nccl"] for each in ranks} - {""}) > 1:
        fix = "GPUs with different versions of NCCL use Gloo. For NCCL, install the same build of torch everywhere."
        return Finding("versions", "warning", "\n".join(lines), fix, ranks)
    return Finding("versions", "passed", "\n".join(lines), facts=ranks)


def _kernels(group: Group) -> Finding:
    problems = [f"{name} can't be used: {why}" for name, why in accelerator.visible_gpus().items() if why]
    error = _kernel_error(group.device, torch.float32)
    if error > _TOLERANCE:
        problems.append(f"Its results are {error:.1%} off the CPU's. Update the driver, and undo any overclocking.")
    if failures := _by_rank(group, " ".join(problems)):
        return Finding("kernels", "failed", failures)
    lacks_cuda = shutil.which("nvidia-smi") and not torch.cuda.device_count()
    if unseen := _by_rank(group, accelerator.problem_with("cuda:0") if lacks_cuda else None):
        return Finding("kernels", "warning", f"NVIDIA's driver is installed, but no GPU can be used.\n{unseen}")
    return Finding("kernels", "passed", "Products, convolutions, norms and attention agree with the CPU's.")


def _bf16(group: Group) -> Finding:
    is_native = accelerator.has_native_bf16(group.device)
    is_wrong = is_native and _kernel_error(group.device, torch.bfloat16) > 0.1
    if wrong := _by_rank(group, "Its results are wrong." if is_wrong else None):
        return Finding("bf16", "failed", wrong, "Update the driver and torch, or train in float32.")
    if emulated := _by_rank(group, None if is_native else "It is emulated, and slower than float32."):
        return Finding("bf16", "warning", emulated, "Use precision='fp16' on an older GPU, and float32 on a CPU.")
    return Finding("bf16", "passed", "Every device computes it natively.")


def _links(group: Group) -> Finding:
    if group.size == 1:
        return Finding("links", "passed", "One rank needs none.")
    links = probe_fleet(group).links
    slowest = min(links, key=lambda link: link.bytes_per_second)
    over_nccl = [" and ".join(map(str, island)) for island in nccl_islands(group.members) if len(island) > 1]
    text = (
        f"The slowest, from rank {slowest.source} to {slowest.target}, has "
        f"{format_bandwidth(slowest.bytes_per_second)} and a delay of {format_seconds(slowest.latency_seconds)}. "
        + (f"Ranks {'; '.join(over_nccl)} use NCCL with each other." if over_nccl else "All use Gloo.")
    )
    facts = [vars(link) for link in links]
    if slowest.bytes_per_second < _SLOW_BYTES_PER_SECOND:
        return Finding(
            "links", "warning", text, "Use a cable if you can. Else expect a pipeline, or try a lossy sync.", facts
        )
    return Finding("links", "passed", text, facts=facts)


def _training(name: str, layout: str, fleet: Group, *, runs_out: bool) -> Finding:
    """A few steps of SGD on unequal shares, against one process on the CPU. Adam would hide a wrong scale."""
    torch.manual_seed(0)
    model = _model(max(4, fleet.size), with_experts=layout == "experts")
    batches = [tuple(torch.randn(2, 4 * fleet.size + 3, _WIDTH)) for _ in range(_STEPS)]
    start = copy.deepcopy(model.state_dict())
    expected = _in_one_process(copy.deepcopy(model), batches)
    loss = _Loss()
    shares = [2] + [1] * (fleet.size - 1)
    try:
        with Trainer(model, _sgd(model), loss, layout=layout, shares=shares, timeout=_TIMEOUT_SECONDS) as trainer:
            for step, batch in enumerate(batches):
                loss.runs_out = runs_out and step == 1 and fleet.rank == fleet.size - 1
                trainer.step(batch)
    except Exception as error:
        return _failure(name, error, fleet)
    got = model.state_dict()  # After `close`, every rank has all of it.
    off = max(_relative(got[key].cpu() - start[key], expected[key] - start[key]) for key in start)
    with connect(_TIMEOUT_SECONDS) as group, group.call("doctor"):
        off = max(group.exchange("the errors", off))
    text = f"The weights are within {off:.0e} of one process's, relative to how far they moved."
    if off > _TOLERANCE:
        return Finding(name, "failed", text, f"Don't train with this layout here. {_REPORT_IT}")
    return Finding(name, "passed", f"A rank ran out of memory, and all repeated the step. {text}" if runs_out else text)


class _Loss:
    runs_out = False
    """Whether the next backward pass is to run out of memory, at its very end."""

    def __call__(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        if self.runs_out:
            x.requires_grad_().register_hook(self._run_out)
        return F.mse_loss(model(x), y)

    def _run_out(self, _: Tensor) -> None:
        self.runs_out = False
        raise torch.OutOfMemoryError("out of memory, on purpose")


def _model(blocks: int, *, with_experts: bool) -> nn.Module:
    def block() -> nn.Module:
        return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH), nn.Tanh())

    # Every token goes to all experts, so that rounding can't change a router's choice.
    last = [MoE([block() for _ in range(4)], _WIDTH, k=4)] if with_experts else []
    return nn.Sequential(*(block() for _ in range(blocks)), *last)


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def _in_one_process(model: nn.Module, batches: list[Any]) -> dict[str, Tensor]:
    optimizer = _sgd(model)
    for batch in batches:
        optimizer.zero_grad()
        _Loss()(model, batch).backward()
        optimizer.step()
    return model.state_dict()


def _kernel_error(device: torch.device, dtype: torch.dtype) -> float:
    """Of a gradient that has been through the usual kinds of kernels."""

    def gradient(x: Tensor, weight: Tensor) -> Tensor:
        y = F.layer_norm(F.conv2d(x, weight.requires_grad_(), padding=1), x.shape[-1:])
        y = F.scaled_dot_product_attention(y, y, y, is_causal=True) @ x
        return torch.autograd.grad(y.square().mean(), weight)[0].float().cpu()

    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 8, 16, 16, generator=generator)
    weight = torch.randn(8, 8, 3, 3, generator=generator)
    return _relative(gradient(x.to(device, dtype), weight.to(device, dtype, copy=True)), gradient(x, weight))


def _relative(got: Tensor, expected: Tensor) -> float:
    return float(((got - expected).norm() / expected.norm()).nan_to_num(nan=1))


def _by_rank(group: Group, problem: str | None) -> str:
    """A line for each rank that has one."""
    problems = enumerate(group.exchange("the problems", problem))
    return "\n".join(f"Rank {group.name(rank)}: {text}" for rank, text in problems if text)


def _failure(name: str, error: Exception, group: Group) -> Finding:
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    fix = "Try again with --backend gloo." if group.uses_nccl else "Check the driver, the free memory and the network."
    return Finding(name, "failed", text, f"{fix} {_REPORT_IT}")


def main(*, prints_json: bool, on_each_machine: bool) -> None:
    """Raises if a check has failed."""
    speaks = os.environ.get("LOCAL_RANK" if on_each_machine else "RANK", "0") == "0"
    findings = []
    with warnings.catch_warnings(action="ignore"):  # What they would say is among the findings.
        for finding in examine():
            findings.append(finding)
            if speaks and not prints_json:
                print(finding, flush=True)
    if speaks and prints_json:
        print(as_json(findings), flush=True)
    if findings[0].facts:  # A launcher ends all ranks when one fails, so wait until all have printed.
        connect(_TIMEOUT_SECONDS).close()
    if any(finding.status == "failed" for finding in findings):
        raise Error(summary(findings))
    if speaks and not prints_json:
        print(summary(findings))


if __name__ == "__main__":
    main(prints_json="--json" in sys.argv, on_each_machine="--on-each-machine" in sys.argv)
