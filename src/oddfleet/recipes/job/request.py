"""What the user asks for, and the one `Config` that it comes to: flags over a file over the run's stored settings.

Nothing here imports torch, so that mistakes are found before any rank starts.
"""

import dataclasses
import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oddfleet.config.errors import Error
from oddfleet.config.local_syncs import Gossip, make_gossip_graph
from oddfleet.config.plan_file import names_plan_file, read_plan
from oddfleet.config.settings import parse_sync, read_memory
from oddfleet.config.shares import check_shares
from oddfleet.recipes.job.config import Config, budgets_in, checked, read_settings
from oddfleet.recipes.job.folder import CONFIG, check_unused
from oddfleet.recipes.tasks.options import flag

PATHS = ("model", "data", "eval_data", "tokens")
# With another value for one of these, a checkpoint's weights, optimizer state or place in the data mean something else.
_FIXED = (
    *(
        "model",
        "lora",
        "lora_alpha",
        "lora_targets",
        "quantize",
        "dtype",
        "experts",
        "tokens",
        "length",
        "overflow",
        "records",
    ),
    *("text_field", "image_size", "augment", "flip"),
    *("batch_size", "seed", "optimizer", "override", "unit_filters", "ema"),
)
_OF_A_TRACE = ("trace", "trace_steps", "trace_warmup", "trace_operators")


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    flags: Mapping[str, Any] = field(default_factory=dict)
    """Only the settings that were given."""
    config_file: Path | None = None
    out: Path | None = None
    resume: bool = False
    dry_run: bool = False
    timeout_seconds: float = 600
    shares_data: bool = False
    """Whether other machines take part, one of which may have the data."""
    round: int | None = None
    """Of an elastic run: how often the ranks have started before, perhaps on other machines."""

    @property
    def elastic(self) -> bool:
        return self.round is not None


def check_request(request: JobRequest, ranks: int | None) -> None:
    """Everything that one machine can tell in an instant."""
    stored = stored_settings(request)
    check_folder(request, stored)
    config = settle(request, stored or {}, ranks, is_main=True)
    if names_plan_file(config.layout):
        read_plan(config.layout)


def stored_settings(request: JobRequest) -> dict[str, Any] | None:
    """Those of the run to resume, if this machine has its folder."""
    if request.resume and request.out and os.path.isfile(request.out / CONFIG):  # noqa: PTH113  It never raises.
        return read_settings(request.out / CONFIG)
    return None


def needs_own_code(request: JobRequest) -> bool:
    """Whether a sync names a reducer by its dotted path: in the flags, in the config file, or in the run to resume."""
    stored = stored_settings(dataclasses.replace(request, resume=True))
    sources = [request.flags, read_settings(request.config_file) if request.config_file else {}, stored or {}]
    return any(re.search(r"\w\.[^\W\d]", str(settings.get("sync", ""))) for settings in sources)


def check_folder(request: JobRequest, stored: Mapping[str, Any] | None) -> None:
    if request.resume and request.out is None:
        raise Error("--resume needs the run's folder. Name it with --out.")
    if request.resume and stored is None:
        raise Error(f"{request.out} holds no run to resume: it has no {CONFIG}. Check --out, or leave --resume out.")
    if not request.resume and request.out:
        check_unused(request.out)


def settle(request: JobRequest, stored: Mapping[str, Any], ranks: int | None, *, is_main: bool) -> Config:
    settings = checked(stored)
    _drop_misfits(settings, ranks)
    if names_plan_file(settings.get("layout")):  # The file may be gone, or be for another fleet.
        del settings["layout"]
    for name in _OF_A_TRACE:  # Or every resumption would overwrite it.
        settings.pop(name, None)
    for given in (read_settings(request.config_file) if request.config_file else {}, checked(request.flags)):
        if given.keys() & {"steps", "epochs"}:
            settings |= {"steps": None, "epochs": None}
        settings |= {name: _absolute(name, value) for name, value in given.items()}
    if request.round:
        _drop_misfits(settings, ranks)
    config = Config(**settings)
    if stored:
        check_same_run(Config(**stored), config, same_paths=is_main and not request.elastic)
    if ranks is not None and ranks > 0:
        _check_fit(config, ranks)
    if config.decay_epochs and config.schedule != "step":
        raise Error(f"--decay-epochs does not apply to the schedule {config.schedule}. Add --schedule step.")
    for name in _OF_A_TRACE if config.trace is None else ():
        if getattr(config, name) is not getattr(Config(), name):
            raise Error(f"{flag(name)} needs a file for the trace. Add one, as in --trace trace.json.")
    for name in () if request.shares_data else lacking_data(config):
        raise no_such_data(config, name)
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and is_main and not importlib.util.find_spec(name):
            raise Error(f'--{name} needs that library. Run `pip install ".[{name}]"` in oddfleet\'s folder.')
    return config


def lacking_data(config: Config) -> list[str]:
    """The settings whose files this machine doesn't have."""
    paths = {name: getattr(config, name) for name in ("data", "eval_data")}
    return [name for name, path in paths.items() if path and not path.startswith("hf:") and not os.path.lexists(path)]


def no_such_data(config: Config, name: str) -> Error:
    path = getattr(config, name)
    return Error(f"There is no file or folder {path}. Give {flag(name)} a path, or hf:NAME for a hub's dataset.")


def _drop_misfits(settings: dict[str, Any], ranks: int | None) -> None:
    """They were meant for another fleet."""
    if ranks is not None and len(settings.get("shares", ())) != ranks:
        settings.pop("shares", None)
    if ranks is not None and budgets_in(settings.get("memory", "")) not in (1, ranks):
        del settings["memory"]


def _absolute(name: str, value: Any) -> Any:
    """So that the run resumes from any working folder. A bare word is a preset's or a tokenizer's name, not a path."""
    if name not in PATHS or (name in ("model", "tokens") and os.sep not in value):
        return value
    path = os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111  They never raise.
    return path if os.path.lexists(path) else value


def _check_fit(config: Config, ranks: int) -> None:
    if config.shares:
        check_shares(config.shares, ranks)
    read_memory(config.memory, ranks)
    for options in map(parse_sync, config.sync):
        if isinstance(options, Gossip):
            make_gossip_graph(options.topology, ranks)


def check_same_run(stored: Config, config: Config, *, same_paths: bool) -> None:
    if len(stored.sync) > 1 and len(config.sync) == 1:
        raise Error("The folder holds a comparison. Leave --sync out, or give --out the folder of one of its runs.")
    if len(stored.sync) == 1 and len(config.sync) > 1:
        raise Error("The folder holds a single run. Give one --sync, or start a comparison in another folder.")
    for name in _FIXED:
        then = getattr(stored, name)
        now = getattr(config, name)
        if then != now and (same_paths or name not in PATHS):  # Other machines may keep the same files elsewhere.
            was = f"without {flag(name)}" if then in (None, ()) else f"with {flag(name)} {then}"
            raise Error(
                f"The run was started {was}, and with {now} it would be another run. Leave {flag(name)} out, or "
                "start a new run in another folder."
            )
