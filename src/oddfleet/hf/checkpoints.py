"""transformers' checkpoints, with oddfleet's inside in place of `optimizer.pt`, so that any fleet can resume.

Only the main rank writes transformers' own files. The others may be on machines that don't share its disk.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from oddfleet.comm.collectives import all_gather
from oddfleet.comm.connect import connect
from oddfleet.config.errors import Error
from oddfleet.hf.training import Training

_OURS = "oddfleet"
_FOR_ALL_RANKS = ("trainer_state.json", "rng_state.pth", "optimizer.pt", "scheduler.pt")


class SavedOnly:
    """A scheduler that checkpoints hold, and that transformers' loop steps."""

    def __init__(self, scheduler: Any) -> None:
        self.state_dict = scheduler.state_dict
        self.load_state_dict = scheduler.load_state_dict

    def step(self) -> None:
        """The loop does."""


class Checkpointing(Training):
    _resumed: Path | None = None
    """oddfleet's part of the checkpoint that training resumes from. One of plain transformers has none."""

    @contextlib.contextmanager
    def _resuming(self, checkpoint: str | bool | None) -> Iterator[str | None]:
        """Gives a folder in which this rank finds what transformers reads.

        The main rank's wish counts, since a script that looks for its last checkpoint finds none on other machines.
        """
        self._resumed = None
        with tempfile.TemporaryDirectory() as copy:
            with contextlib.closing(connect()) as group, group.call("resume_from_checkpoint"):
                found = self._find(checkpoint) if group.rank == 0 and checkpoint else None
                folder, names = group.exchange("the checkpoint", found)[0] or ("", [])
                for name in sorted(set(names) & set(_FOR_ALL_RANKS)):
                    content = bytearray(Path(folder, name).read_bytes() if found else b"\0")
                    received = all_gather(group, name, torch.frombuffer(content, dtype=torch.uint8))[0]
                    Path(copy, name).write_bytes(received.cpu().numpy().tobytes())
            self._resumed = Path(folder, _OURS) if _OURS in names else None
            yield (folder if found else copy) if folder else None

    def _find(self, checkpoint: str | bool) -> tuple[str, list[str]]:
        where: Any = self.args.output_dir if checkpoint is True else checkpoint
        folder = get_last_checkpoint(where) if checkpoint is True and Path(where).is_dir() else where
        if not folder or not Path(folder, _FOR_ALL_RANKS[0]).is_file():
            raise Error(f"The main rank finds no whole checkpoint in {where}. Name one, or start without resuming.")
        return str(folder), [path.name for path in Path(folder).iterdir()]

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """All ranks start from the main rank's weights."""
        if self._resumed is None and self.is_world_process_zero():
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        assert self.fleet
        super()._save_checkpoint(model, trial)
        best = self._agree_on_the_best()
        if self.is_local_process_zero() and not self.args.should_save:  # This machine may have copies of its own.
            limit = self.args.save_total_limit
            rotate_checkpoints(self._get_output_dir(trial), save_total_limit=limit, best_model_checkpoint=best)

    def _agree_on_the_best(self) -> str | None:
        """transformers forgets a best checkpoint whose folder it can't see."""
        assert self.fleet
        best: str | None = self.fleet.of_main("the best checkpoint", self.state.best_model_checkpoint)
        self.state.best_model_checkpoint = best
        return best

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self.fleet is None or self.fleet.has_the_model:
            super()._save(output_dir, state_dict)
            return
        folder = output_dir or self.args.output_dir
        self.fleet.export(folder, overwrite=True)
        if self.args.should_save:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, Path(folder, "training_args.bin"))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.fleet
        self.fleet.save(Path(output_dir, _OURS), overwrite=True)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:  # All ranks have the same.
            super()._save_rng_state(output_dir)

    def _load_best_model(self) -> None:
        assert self.fleet
        ours = Path(self.state.best_model_checkpoint, _OURS)
        if self.fleet.of_main("the best checkpoint's kind", ours.is_dir()):
            self.fleet.load(ours, only="weights")
            return
        with self.fleet.gathered():
            if self.is_world_process_zero():
                super()._load_best_model()
