"""`oddfleet export`: turn a checkpoint into weights that load without oddfleet."""

from pathlib import Path
from typing import Annotated

import typer

from oddfleet.spec.errors import Error
from oddfleet.zoo.job.checkpoints import checkpoint_at, run_of, saved_steps
from oddfleet.zoo.job.folder import copy_assets


def export(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A checkpoint, or a run folder for its newest one.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder for the weights.")],
    weights: Annotated[
        str | None, typer.Option(metavar="ema", help="Export the average of the weights in their place.")
    ] = None,
) -> None:
    """Turn a checkpoint into weights that load without oddfleet."""
    if weights not in (None, "ema"):
        raise Error(f"Unknown weights '{weights}'. Give --weights ema, or leave it out for the model's own.")
    if not checkpoint.is_dir():
        raise Error(f"There is no folder {checkpoint}. Name a checkpoint's folder, or a run folder.")
    if steps := saved_steps(checkpoint):
        checkpoint = checkpoint_at(checkpoint, steps[-1])
    from oddfleet.checkpoint.export import export_checkpoint

    paths = export_checkpoint(checkpoint, out, average=weights == "ema")
    if run := run_of(checkpoint):
        paths += copy_assets(run, out)
    print(f"Exported {checkpoint} to {out}: {', '.join(path.name for path in paths)}")
