"""`oddfleet export`: turn a checkpoint into weights that load without oddfleet."""

from pathlib import Path
from typing import Annotated

import typer

from oddfleet.cli.display import quieten_hugging_face
from oddfleet.spec.errors import Error
from oddfleet.zoo.job.checkpoints import checkpoint_at, run_of, saved_steps
from oddfleet.zoo.job.folder import ASSETS


def export(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A checkpoint, or a run folder for its newest one.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder for the weights.")],
    weights: Annotated[
        str | None, typer.Option(metavar="ema", help="Export the average of the weights in their place.")
    ] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge a LoRA adapter into its base, and write the whole model.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run's export in OUT.")] = False,
) -> None:
    """Turn a checkpoint into weights that load without oddfleet."""
    if weights not in (None, "ema"):
        raise Error(f"Unknown weights '{weights}'. Give --weights ema, or leave it out for the model's own.")
    if not checkpoint.is_dir():
        raise Error(f"There is no folder {checkpoint}. Name a checkpoint's folder, or a run folder.")
    if steps := saved_steps(checkpoint):
        checkpoint = checkpoint_at(checkpoint, steps[-1])
    from oddfleet.checkpoint.export import export_checkpoint

    if merge:
        quieten_hugging_face()
    run = run_of(checkpoint)
    assets = run / ASSETS if run and (run / ASSETS).is_dir() else None
    names = export_checkpoint(
        checkpoint, out, average=weights == "ema", merge=merge, overwrite=overwrite, assets=assets
    )
    print(f"Exported {checkpoint} to {out}: {', '.join(names)}")
