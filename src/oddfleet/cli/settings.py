"""Makes a flag of each field of `Config`, with the field's docstring as its help."""

import ast
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import typer

from oddfleet.zoo.job.config import Config
from oddfleet.zoo.tasks.options import TaskOptions

Command = TypeVar("Command", bound=Callable[..., Any])

_PANELS = {  # By the first setting in each.
    "model": "Model and data",
    "steps": "Training",
    "layout": "Fleet",
    "eval_every": "Evaluation and checkpoints",
    "trace": "Trace",
}
_METAVARS = {int: "N", float: "X", str: "TEXT"}


def with_setting_flags(command: Command) -> Command:
    """The flags arrive in the command's `**` parameter, with None for those that are not given."""
    signature = inspect.signature(command)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    flags = list(_flags())
    command.__dict__["__signature__"] = signature.replace(parameters=[*own, *flags])
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
    return command


def _flags() -> Iterator[inspect.Parameter]:
    hints, helps = get_type_hints(Config), _docstrings(TaskOptions) | _docstrings(Config)
    panel = None
    for field in dataclasses.fields(Config):
        panel = _PANELS.get(field.name, panel)
        kind, metavar, choices = _flag_type(hints[field.name])
        value = ", ".join(field.default) if isinstance(field.default, tuple) else field.default
        default = f"Default: {'on' if value is True else value}." if value else ""
        text = " ".join(filter(None, [choices, helps.get(field.name), default])).replace("`", "")
        place = "Switches: --no-NAME turns one off" if kind is bool else panel
        option = typer.Option(help=text, metavar=metavar, rich_help_panel=place, show_default=False)
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        yield inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag_type(hint: Any) -> tuple[Any, str | None, str]:
    """The type, its name and any choices. Whatever is more than a number or a switch goes to `Config` as text."""
    if hint == tuple[str, ...]:
        return list[str], "TEXT", ""
    kinds = [kind for kind in get_args(hint) if kind is not type(None)] if _is_union(hint) else [hint]
    if get_origin(kinds[0]) is Literal:
        return str, "NAME", f"One of {', '.join(get_args(kinds[0]))}."
    if get_origin(kinds[0]) is tuple:
        return str, "LIST", ""
    return (kinds[0], _METAVARS.get(kinds[0]), "") if len(kinds) == 1 else (str, "TEXT", "")


def _is_union(hint: Any) -> bool:
    return get_origin(hint) not in (None, Literal, tuple)


def _docstrings(cls: type) -> dict[str, str]:
    module = ast.parse(inspect.getsource(inspect.getmodule(cls) or cls))
    body = next(node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == cls.__name__)
    return {
        ast.unparse(field.target): ast.literal_eval(following.value)
        for field, following in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }
