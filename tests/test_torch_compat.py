"""torch's private names stand in one module, and each has a test that fails by its name if torch drops it."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage

import oddfleet
from oddfleet import torch_compat

PACKAGE = Path(oddfleet.__file__).parent
_PRIVATE = re.compile(r"(^|\.)_[A-Za-z]")


def private_names(file):
    """Those that are reached from `torch` by imports and dots, and the attributes of any other object."""
    dotted, attributes = set(), set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            dotted |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch\.[\w.]+", str(node.value)):
            dotted.add(node.value)
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"(torch|dist|nn|F|aten)\.[\w.]+", ast.unparse(node)):
            dotted.add(ast.unparse(node))
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            attributes.add(node.attr)
    return (sorted(filter(_PRIVATE.search, names)) for names in (dotted, attributes))


DOTTED, ATTRIBUTES = private_names(PACKAGE / "torch_compat.py")


@pytest.mark.parametrize("name", DOTTED)
def test_torch_still_has(name):
    assert pkgutil.resolve_name(name) is not None


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_object_of_torch_still_has(name):
    x, gloo = torch.ones(1, requires_grad=True), torch.distributed.ProcessGroupGloo
    owners = [x, nn.Module(), torch.ops.aten.add.Tensor, Identity.apply(x).grad_fn, gloo, gloo._Options, PipelineStage]
    if name in ("_group_start", "_group_end") and not torch.distributed.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    owners.append(getattr(torch.distributed, "ProcessGroupNCCL", None))
    assert any(hasattr(owner, name) for owner in owners)


def test_the_names_that_stand_in_strings_still_mean_what_they_did():
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    assert torch_compat.uncompiled_module(torch.compile(layer)) is layer
    assert [saved.data_ptr() for saved in torch_compat.saved_by(x.sin().grad_fn)] == [x.data_ptr()]
    assert all(hasattr(*place) for place in torch_compat.GROUPED_MM_NAMES)
    torch_compat.pass_as_parameter(x)
    assert isinstance(x, nn.Parameter)


def test_torch_still_asks_a_dispatch_mode_should_skip_dynamo():
    assert torch_compat.TorchDispatchMode._should_skip_dynamo()


def test_no_other_module_uses_a_private_name_of_torch():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        dotted, attributes = private_names(file)
        if file.name != "torch_compat.py" and (names := dotted + [name for name in attributes if name in ATTRIBUTES]):
            found[file.name] = names
    assert not found
