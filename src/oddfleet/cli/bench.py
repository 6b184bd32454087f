"""`oddfleet bench`: time oddfleet beside PyTorch's own strategies."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from oddfleet.cli.flags import Backend, Devices, Json, Model, Ranks, become_rank, by_rank
from oddfleet.config.errors import Error
from oddfleet.config.settings import check_timeout
from oddfleet.launch.failure import Failure
from oddfleet.tools.bench.figures import Comparison, format_comparison
from oddfleet.tools.bench.options import DtypeName, OptimizerName, Precision, Setup, find_contender, start_fork_server

_DEFAULT_CONTENDERS = ("oddfleet", "ddp", "ddp-1mb")


def _count(text: str) -> Any:
    return typer.Option(metavar="N", min=1, help=text)


def bench(
    context: typer.Context,
    contenders: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CONTENDER",
            help="oddfleet, oddfleet=LAYOUT+SYNC, or PyTorch's ddp, fsdp2, gpipe, 1f1b or zbv, with options as in "
            f"fsdp2:keep=forward. Default: {' '.join(_DEFAULT_CONTENDERS)}.",
        ),
    ] = None,
    model: Model = Setup.model,
    batch_size: Annotated[int, _count("Rows in a step, over all ranks.")] = Setup.rows,
    length: Annotated[int, _count("Tokens in a row, for a language model.")] = Setup.length,
    vocabulary: Annotated[int | None, _count("Of a language model. Default: its own, or 256.")] = None,
    image_size: Annotated[int | None, _count("An image's side in pixels. Default: the model's own, or 32.")] = None,
    classes: Annotated[int | None, _count("Of an image model. Default: its own, or 10.")] = None,
    experts: Annotated[int | None, _count("In each layer of a built-in mixture of experts.")] = None,
    optimizer: Annotated[
        OptimizerName, typer.Option(metavar="NAME", help="adamw, adam, sgd or nesterov.")
    ] = Setup.optimizer,
    precision: Annotated[
        Precision, typer.Option(metavar="NAME", help="Mixed precision: none, bf16 or fp16.")
    ] = Setup.precision,
    dtype: Annotated[
        DtypeName, typer.Option(metavar="NAME", help="Of the parameters: float32, bfloat16, float16 or float64.")
    ] = Setup.dtype,
    memory: Annotated[
        str | None, typer.Option(metavar="LIST", help="Each rank's budget, such as 24GB,8GB. Default: measured.")
    ] = None,
    shares: Annotated[
        str | None, typer.Option(metavar="LIST", help="Fixed shares for oddfleet, such as 3,1. Default: measured.")
    ] = None,
    meta: Annotated[
        bool, typer.Option("--meta", help="Build split models on the meta device, even if they would fit whole.")
    ] = False,
    warmup: Annotated[int, _count("Steps before the timed ones.")] = Setup.warmup,
    rounds: Annotated[int, _count("Turns of each contender.")] = Setup.rounds,
    steps: Annotated[int, _count("Steps in a turn.")] = Setup.steps,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The longest that building a model, or a step, may take.")
    ] = Setup.timeout_seconds,
    profile: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a trace of each contender to this folder.")
    ] = None,
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the figures as CSV.")] = False,
) -> None:
    """Time oddfleet beside PyTorch's own strategies."""
    if as_json and as_csv:
        raise Error("--json and --csv both go to standard output. Give one of them.")
    chosen = {name: find_contender(name) for name in contenders or _DEFAULT_CONTENDERS}
    setup = Setup(
        model=model,
        rows=batch_size,
        length=length,
        vocabulary=vocabulary,
        image_size=image_size,
        classes=classes,
        experts=experts,
        optimizer=optimizer,
        precision=precision,
        dtype=dtype,
        meta=meta,
        memory=memory,
        shares=None if shares is None else by_rank("--shares", shares, "3,1"),
        warmup=warmup,
        rounds=rounds,
        steps=steps,
        timeout_seconds=check_timeout(timeout),
    )
    become_rank(context, ranks, devices, backend)
    is_main = os.environ.get("RANK", "0") == "0"

    def announce(news: str) -> None:
        if is_main:
            print(news, file=sys.stderr)

    def on_failure(name: str, failure: Failure) -> None:
        announce(f"{failure.traceback * context.obj.debug}{name} is out")

    with start_fork_server(model) as fork_server:  # It imports torch while this process does.
        from oddfleet.tools.bench.compare import compare

        comparison = compare(fork_server, setup, chosen, profile, announce, on_failure)
    if is_main:
        _print(comparison, as_json, as_csv)


def _print(comparison: Comparison, as_json: bool, as_csv: bool) -> None:
    """A run in which nothing was timed is an error, after which a program still gets its rows."""
    if as_json or as_csv:
        print(comparison.to_json() if as_json else comparison.to_csv(), end="", flush=True)
    elif comparison.seconds:
        print(format_comparison(comparison))
    if not comparison.seconds:
        too_large = all(figures.status == "does not fit" for figures in comparison.contenders.values())
        reasons = " ".join(f"{name}: {figures.reason}" for name, figures in comparison.contenders.items())
        advice = "Choose a smaller model or batch, or add ranks." if too_large else "--debug shows the tracebacks."
        raise Error(f"No contender could train {comparison.model}. {reasons} {advice}")
