"""Taking a run up again, from the newest checkpoint that any machine has."""

import warnings
from pathlib import Path
from typing import Any

from oddfleet.comm.group import Group
from oddfleet.engine.trainer import Trainer
from oddfleet.spec.disk import checkpoint_in
from oddfleet.spec.errors import Error, PeerError
from oddfleet.zoo.job import folder as files
from oddfleet.zoo.job.checkpoints import checkpoint_at, names_like, saved_steps, step_of
from oddfleet.zoo.job.identity import has_checksum, is_same_data, run_held_by
from oddfleet.zoo.job.progress import Progress
from oddfleet.zoo.job.records import copy_records, speaks_for_machine


def find_saved_steps(group: Group, trainer: Trainer, folder: Path, elastic: bool) -> list[int]:
    """Those of the run's checkpoints, oldest first. The main rank's folder is then fit to go on from the last."""
    if run := next(filter(None, group.exchange("the run", run_held_by(folder))), None):
        trainer._continue_run(run)
    # Loading refuses a damaged one by name. An elastic run, which nobody watches, rather takes the one before.
    if elastic:
        found = trainer.checkpoints(folder / files.CHECKPOINTS, "step-*[0-9]")
        saved = sorted(step for path in found if (step := step_of(path.name)) is not None)
    else:
        saved = sorted({step for steps in group.exchange("the checkpoints", saved_steps(folder)) for step in steps})
    if elastic and saved:
        copy_records(group, folder, source=_keepers(group, folder, saved[-1])[0])
    if group.rank == 0 and not saved:
        files.start_over(folder)
    group.exchange("the start")
    return saved


def resume(trainer: Trainer, folder: Path, saved: list[int], data: str, *, relabelled: bool = False) -> dict[str, Any]:
    """Returns the checkpoint's `extra`. The same data may give other rows if it is `relabelled`."""
    checkpoint = checkpoint_at(folder, saved[-1])
    try:
        extra = trainer.load(checkpoint)
    except Error as error:
        if isinstance(error, PeerError) or len(saved) == 1:
            raise
        raise Error(f"{error}\nTo resume from step {saved[-2]}, move {checkpoint} away.") from error
    if not isinstance(extra, dict) or extra.get("version") != Progress.version:
        raise Error(f"{checkpoint} was not saved by this version of `oddfleet train`. Resume with what saved it.")
    if relabelled and not has_checksum(extra["data"]) and not is_same_data(extra["data"], data):
        warnings.warn(
            "The conversations give other rows than when this run began: either they have changed, or only their "
            "replies, which now come from the chat template's marks. The run goes on with these.",
            stacklevel=2,
        )
    elif not is_same_data(extra["data"], data):
        raise Error(
            f"The run in {folder} was trained on other data: {extra['data']}, where now there are {data}. Give --data "
            "the same data, or start a new run in another folder."
        )
    # This removes no checkpoint, only what a kill has left. A finished run would have no later save to do that.
    trainer.prune(checkpoint.parent, len(saved), pattern=names_like(checkpoint))
    return extra | {"data": data}


def restore_second_copy(group: Group, trainer: Trainer, folder: Path, progress: Progress) -> None:
    """Of the checkpoint just loaded, if a lost machine took one along."""
    if len(_keepers(group, folder, trainer.steps)) < min(2, sum(group.exchange("the machines", speaks_for_machine()))):
        trainer.save(checkpoint_at(folder, trainer.steps), progress.to_extra(), background=True)


def _keepers(group: Group, folder: Path, step: int) -> list[int]:
    """A rank of each machine that has that checkpoint."""
    found = checkpoint_in(checkpoint_at(folder, step)) if speaks_for_machine() else None
    answers = group.exchange("the keepers", found is not None and not found.damage)
    return [rank for rank, has_it in enumerate(answers) if has_it]
