"""The checkpoints inside a folder, across all machines: which are whole, which is newest, and which may go."""

import fnmatch
import os
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from oddfleet.checkpoint.folder import find_damage, open_tensors, read_manifest
from oddfleet.checkpoint.state import History
from oddfleet.comm.group import Group
from oddfleet.pieces.tensor_reader import TensorReader
from oddfleet.spec.disk import checkpoint_in, remove_checkpoint
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import Manifest


class Found(NamedTuple):
    """One rank's copy of a checkpoint. They sort by age."""

    saved_at: float
    steps: int
    name: str
    """Inside the folder. Empty for the folder itself."""
    rank: int
    run: str
    damage: str
    saved_as: str | None
    """The name that its save gave it, if the manifest says."""


def find_checkpoints(group: Group, folder: Path, pattern: str, history: History) -> list[str]:
    """The names of one run's, oldest first. The newest has passed its checksums, and the others have their sizes."""
    paths = {path.name: path for path in _inside(folder, pattern)} | {"": folder}
    found = _of_one_run(_survey(group, paths), history)
    whole, damaged = _verify_newest(group, folder, found, 1, history)
    if damaged and not whole:
        raise Error(
            f"{folder} has no whole checkpoint to go on from. {_damage_of(group, damaged[-1])} To start afresh, save "
            "to another folder."
        )
    _pass_over(group, folder, damaged, history)
    return [each.name for each in whole]


def open_newest(group: Group, folder: Path, history: History) -> tuple[int, Manifest | None, TensorReader | None]:
    """The rank with the newest copy of this checkpoint that passes its checksums, and on that rank the copy."""
    everything = _survey(group, {"": folder})
    if not (copies := _of_one_run(everything, history)):
        problem = f"{folder} holds a checkpoint of another run."
        try:
            read_manifest(folder)
        except Error as error:
            problem = str(error)
        raise Error(max(group.exchange("the problems", [folder.exists(), problem]), key=lambda each: each[0])[1])

    damaged = [each for each in copies if each.damage]
    for copy in _newest_first([each for each in copies if not each.damage]):
        manifest, reader, problem = None, None, ""
        if group.rank == copy.rank:
            try:
                manifest = read_manifest(folder)
                reader = open_tensors(folder, manifest)
            except Error as error:
                problem = str(error)
        if problem := group.exchange("the check of the files", problem)[copy.rank]:
            damaged.append(copy._replace(damage=problem))
            continue
        _pass_over(group, folder, damaged, history)
        if (others := [each for each in everything if each not in copies]) and group.rank == 0:
            warnings.warn(
                f"{folder} is loaded from rank {group.name(copy.rank)}, at step {copy.steps}. Rank "
                f"{group.name(others[0].rank)} has one of another run there.",
                stacklevel=5,
            )
        return copy.rank, manifest, reader
    raise Error(_damage_of(group, damaged[0]))


def prune_checkpoints(
    group: Group, run: str, folder: Path, keep: int, pattern: str, spare: Collection[str], history: History
) -> None:
    """Of the series that the run saved to last, remove all but the newest `keep` whole ones and those in `spare`."""
    try:
        paths = {path.name: path for path in _inside(folder, pattern) if not path.is_symlink()}
    except Error:
        paths = {}
    everything = _survey(group, paths)
    own = [each for each in everything if each.run == run and each.saved_as in (None, each.name)]
    series = _series(own[-1].name) if own and own[-1] in _without_twins(own) else None
    own = _without_twins([each for each in own if _series(each.name) == series])
    # An old checkpoint goes only for newer ones that would load.
    whole, damaged = _verify_newest(group, folder, own, keep if len({each.name for each in own}) > keep else 0, history)
    old = {each.name for each in whole[:-keep]} - {each.name for each in damaged} - set(spare)
    with_manifest = {each.name for each in everything if each.rank == group.rank}
    for name, path in paths.items():
        if name in old or (name not in with_manifest and _series(name) == series):
            try:
                remove_checkpoint(path, run)
            except OSError as error:
                warnings.warn(f"The old checkpoint {path} could not be removed: {error.strerror}.", stacklevel=4)
    group.exchange("the end")


def _inside(folder: Path, pattern: str) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if fnmatch.fnmatchcase(path.name, pattern) and path.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Error(f"{folder} can't be searched for checkpoints: {error.strerror}. Choose another.") from error


def _survey(group: Group, paths: Mapping[str, Path]) -> list[Found]:
    """All ranks' copies, oldest first."""
    mine = []
    for name, path in paths.items():
        if stored := checkpoint_in(path):
            manifest = stored.manifest
            steps, saved_as = (manifest.steps, manifest.values.get("saved_as")) if manifest else (0, None)
            mine.append(Found(stored.saved_at, steps, name, group.rank, stored.run, stored.damage, saved_as))
    return sorted(Found(*each) for listed in group.exchange("the checkpoints", mine) for each in listed)


def _of_one_run(found: Sequence[Found], history: History) -> list[Found]:
    """That which saved last, with the checkpoints that are too damaged to say whose they are."""
    known = [each for each in found if each.run]
    if known and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        # A newcomer has the last ranks, and must not bring its own run into one that is going on.
        first = min(each.rank for each in known)
        known = [each for each in known if each.rank == first]
    run = history.only_run or (known[-1].run if known else "")
    return [each for each in found if each.run in (run, "")]


def _verify_newest(
    group: Group, folder: Path, found: Sequence[Found], count: int, history: History
) -> tuple[list[Found], list[Found]]:
    """The newest undamaged copy of each name, and the damaged ones. It checks contents until `count` have passed."""
    whole: dict[str, Found] = {}
    damaged = []
    for copy in _newest_first(found):
        damage = copy.damage
        if not damage and copy.name not in whole and len(whole) < count:
            own = find_damage(folder / copy.name, history.checked) if group.rank == copy.rank else ""
            damage = group.exchange("the check of a checkpoint", own)[copy.rank]
        if damage:
            damaged.append(copy._replace(damage=damage))
        else:
            whole.setdefault(copy.name, copy)
    return list(reversed(whole.values())), sorted(damaged)


def _newest_first(found: Sequence[Found]) -> list[Found]:
    """Among equals, one made by hand comes after its original, and the first rank's before the others'."""
    return sorted(found, key=lambda each: (-each.saved_at, -each.steps, each.name != each.saved_as, each.rank))


def _pass_over(group: Group, folder: Path, damaged: Sequence[Found], history: History) -> None:
    by_name = {each.name: each for each in reversed(damaged)}
    for name, copy in by_name.items():
        history.passed_over.add((folder / name).resolve())
        if group.rank == 0:
            warnings.warn(f"{folder / name} is kept, but passed over. {_damage_of(group, copy)}", stacklevel=5)


def _damage_of(group: Group, copy: Found) -> str:
    return f"On rank {group.name(copy.rank)}: {copy.damage}" if group.size > 1 else copy.damage


def _series(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)


def _without_twins(found: Sequence[Found]) -> list[Found]:
    """Of one save under two names, either may be a copy made by hand, unless the manifest gives its name."""
    names: dict[float, set[str]] = {}
    for each in found:
        names.setdefault(each.saved_at, set()).add(each.name)
    return [each for each in found if each.saved_as or len(names[each.saved_at]) == 1]
