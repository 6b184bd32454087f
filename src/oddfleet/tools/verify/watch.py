"""A trainer that records its first steps, and writes nothing where the script's real runs do."""

import builtins
import contextlib
import functools
import hashlib
import inspect
import io
import os
import shutil
import stat
import sys
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.comm.connect import choose_device
from oddfleet.comm.raw import checksum
from oddfleet.config.errors import Error
from oddfleet.config.options import Auto
from oddfleet.config.plan import layout_text
from oddfleet.config.results import BackwardResult, StepResult
from oddfleet.config.settings import parse_layout, parse_sync
from oddfleet.config.syncs import Exact
from oddfleet.data.batch import Batch, LoadedBatch, is_loaded, read_batch
from oddfleet.data.loss import DefaultLoss, LossFunction, Objective, tolerance_of
from oddfleet.data.modes import private_generators
from oddfleet.data.trees import leaves
from oddfleet.engine.trainer import Trainer
from oddfleet.nn.moe import MoE
from oddfleet.state.buffers import Snapshot, buffer_slots
from oddfleet.tools.verify.record import (
    ROUNDINGS,
    Record,
    WatchedRun,
    WatchedStep,
    WatchOrders,
    coarsest_precision,
)
from oddfleet.torch_compat import BatchNorm, Dropout

# Trials on a script's model, loss and data, which may later explain a difference.

_MOST_SAMPLES = 64


def mark_of(tree: Any) -> list[Any]:
    """A fingerprint that doesn't depend on the ranks or their shares, for `rows.fingerprint.alike`."""
    exact = 0
    projections = []
    for path, leaf in sorted(leaves(tree, "", is_loaded), key=lambda item: item[0]):
        if isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.astype("float64"))
        if isinstance(leaf, LoadedBatch):
            exact = zlib.crc32(f"{path}{leaf.end.epoch} {leaf.end.sample}".encode(), exact)
        elif isinstance(leaf, str | int):
            exact = zlib.crc32(ascii((path, leaf)).encode(), exact)
        elif isinstance(leaf, Tensor):
            exact = zlib.crc32(f"{path}{tuple(leaf.shape)}".encode(), exact)
            values = plain(leaf).double().reshape(-1).nan_to_num(0, 0, 0)
            weights = torch.arange(len(values), dtype=values.dtype, device=values.device).square_().sin_()
            projections.append([float(values @ weights), float(values.norm())])
    return [exact, *projections]


def mark_of_dataset(dataset: Any, *settings: object) -> list[Any]:
    """By its ends. A stream is left alone, since reading may use it up."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        return mark_of(settings)
    with private_generators(0, torch.device("cpu")):
        return mark_of([settings, len(dataset), dataset[0], dataset[len(dataset) - 1]])


def plain(tensor: Tensor) -> Tensor:
    """Dense, real and on the CPU."""
    dense = tensor.detach().to_dense().cpu().resolve_conj()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).contiguous()


def switch_off_dropout(model: nn.Module) -> None:
    """Attention and recurrent layers keep their rate as a number of their own."""
    for module in model.modules():
        if isinstance(module, Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in ("dropout", "layerdrop", "drop_prob")):
                vars(module)[name] = 0.0


def is_random(objective: Objective, batch: Batch, most_samples: int | None) -> bool:
    """Whether the loss follows the seed. A trial that fails proves nothing."""
    samples = range(min(batch.samples, most_samples or _MOST_SAMPLES, _MOST_SAMPLES))
    batch = batch.holding(samples)
    before = Snapshot(buffer_slots(objective.model))
    losses = []
    try:
        for seed in (0, 1):
            with warnings.catch_warnings(action="ignore"), torch.no_grad(), private_generators(seed, objective.device):
                losses.append(float(objective(batch, samples).mean))
            before.restore()
    except Exception:
        before.restore()
        return False
    return abs(losses[0] - losses[1]) > tolerance_of(objective) / 100 * abs(losses[0])


# Keeps a script from changing the files of its real runs.
#
# What it writes to a foreign file through `open`, `torch.save` or safetensors goes to a stand-in, and it reads that
# back. Any other way in which Python changes or removes such a file is refused.

_CACHES = {".cache", "__pycache__"}
_SYSTEM = ("/dev/", "/proc/", "/sys/")
_WRITES = os.O_WRONLY | os.O_RDWR


def stand_in(path: str | os.PathLike[str], folder: Path) -> Path:
    """Where in a run's folder something goes that is meant for `path`."""
    return folder / "files" / os.path.realpath(path).lstrip(os.sep)


class _Ownership:
    """Which files the script has made itself, in any of verify's runs. All others may be a real run's, even new ones.

    Each has a mark beside the runs' folders. A folder's mark counts for all that is in it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    def claim(self, file: str | os.PathLike[str]) -> None:
        """Before the script writes there. It gets the place if that holds nothing."""
        path = _real(file)
        if not (self._is_spared(file) or path.is_dir() or _has_contents(path)):
            self._mark(path).mkdir(parents=True, exist_ok=True)

    def is_foreign(self, file: str | os.PathLike[str]) -> bool:
        path = _real(file)
        if self._is_spared(file) or not _has_contents(path):
            return False
        return not any(self._mark(each).exists() for each in (path, *path.parents))

    def _is_spared(self, file: str | os.PathLike[str]) -> bool:
        named = Path(os.fsdecode(file)).absolute()  # As a link, /dev/stderr may lead to any file.
        is_the_systems = str(named).startswith(_SYSTEM) or not _CACHES.isdisjoint(named.parts)
        return is_the_systems or _real(file).is_relative_to(self._folder)

    def _mark(self, path: Path) -> Path:
        return self._folder.parent / "made" / hashlib.sha256(os.fsencode(path)).hexdigest()


def _real(file: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.fsdecode(file)))


def shelter_files(folder: Path) -> None:
    """For the rest of this process."""
    real_open = io.open
    real_save = torch.save
    real_save_file = safetensors.torch.save_file
    ownership = _Ownership(folder)

    def diverted(file: Any, mode: str) -> Any:
        if not isinstance(file, str | os.PathLike):
            return file
        if set(mode) & set("wax+"):
            ownership.claim(file)
        if not ownership.is_foreign(file):
            return file
        other = stand_in(os.fsdecode(file), folder)
        if set(mode) & set("wa+") and not other.exists():
            other.parent.mkdir(parents=True, exist_ok=True)
            with real_open(other, "ab") as copy, real_open(file, "rb") as original:
                shutil.copyfileobj(io.BytesIO() if "w" in mode else original, copy)
        return other if other.exists() else file

    def sheltered_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return real_open(diverted(file, mode), mode, *args, **kwargs)

    def sheltered_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        real_save(obj, diverted(f, "w"), *args, **kwargs)

    def sheltered_save_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        real_save_file(tensors, diverted(filename, "w"), *args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = sheltered_open
    vars(torch)["save"] = sheltered_save
    vars(safetensors.torch)["save_file"] = sheltered_save_file
    sys.addaudithook(functools.partial(_refuse_losses, ownership))


def _refuse_losses(ownership: _Ownership, event: str, arguments: tuple[Any, ...]) -> None:
    made: tuple[Any, ...] = ()
    at_risk: tuple[Any, ...] = ()
    if event == "os.rename":
        made, at_risk = arguments[1:2], arguments[:2]
    elif event == "tempfile.mkdtemp":  # No other run knows its name.
        made = arguments[:1]
    elif event == "open" and arguments[2] & _WRITES:
        made = at_risk = arguments[:1]
    elif event in ("os.truncate", "shutil.rmtree") or (event == "os.remove" and arguments[1] == -1):
        at_risk = arguments[:1]  # A name in another folder is rmtree's, which has been judged whole.
    for path in (os.fsdecode(path) for path in at_risk if not isinstance(path, int)):
        inside = () if event == "open" else (Path(at, name) for at, _, names in os.walk(path) for name in names)
        if ownership.is_foreign(path) or any(map(ownership.is_foreign, inside)):
            raise Error(
                f"The script was about to replace or remove {path}, and verify keeps what other runs have saved. "
                "Give the script another place to write to."
            )
    for path in (path for path in made if not isinstance(path, int)):
        ownership.claim(path)


def _has_contents(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        found = path.stat()
        return stat.S_ISREG(found.st_mode) and found.st_size > 0
    return False


_PATIENCE = 10  # Times the steps, for a trainer that steps less often than another.


class Watch:
    """Over all trainers of one rank. It calls `stop`, on all ranks at once, when it has seen enough."""

    def __init__(self, orders: WatchOrders, run: WatchedRun, stop: Callable[[], None]) -> None:
        self.orders = orders
        self.run = run
        self._stop = stop
        self.records: list[Record] = []

    def write(self) -> None:
        self.run.write(int(os.environ.get("RANK", 0)), self.records)

    def stepped(self, calls: int) -> None:
        if all(len(r.steps) >= self.orders.steps for r in self.records) or calls >= _PATIENCE * self.orders.steps:
            self._stop()

    def trainer_class(self) -> type[Trainer]:
        return type("Trainer", (_Watched,), {"_watch": self})


class _Watched(Trainer):
    _watch: Watch

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        watch = self._watch
        record = Record()
        given = inspect.signature(Trainer).bind(*args, **kwargs).arguments
        given |= {name: value for name in ("layout", "sync") if (value := getattr(watch.orders, name))}
        sync = parse_sync(given.get("sync", Exact.name))
        record.sync = str(sync)
        record.is_lossy = not isinstance(sync, Exact)
        record.has_fixed_shares = given.get("shares") is not None
        if given.get("run_dir") is not None:
            given["run_dir"] = stand_in(given["run_dir"], watch.run.folder)
        if not watch.orders.dropout and isinstance(given["model"], nn.Module):
            switch_off_dropout(given["model"])
        self._watched_number = len(watch.records)
        self._watched_record = record
        self._watched_arguments = given
        self._watched_calls = 0
        self._watched_sums = dict[str, int]()
        self._watched_batches: list[tuple[Any, LossFunction | None]] = []
        super().__init__(**given | _overrides(watch.orders, given.get("layout", Auto.name)))
        watch.records.append(record)
        watch.write()

    def step(self, batch: Any, *, loss: LossFunction | None = None, optimizer: Any = None) -> StepResult:
        self._watch_call(batch, loss)
        result = super().step(batch, loss=loss, optimizer=optimizer)
        self._watch_update(result)
        return result

    def backward(self, batch: Any, *, loss: LossFunction | None = None, last: bool = False) -> BackwardResult:
        self._watch_call(batch, loss)
        return super().backward(batch, loss=loss, last=last)

    def update(self, optimizer: Any = None) -> StepResult:
        result = super().update(optimizer)
        self._watch_update(result)
        return result

    def batches(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Any:
        self._watched_record.datasets.append(mark_of_dataset(dataset, batch_size, options.get("seed", 0)))
        self._watch.write()
        return super().batches(dataset, batch_size, **options)

    def load(self, folder: Any, *args: Any, **kwargs: Any) -> Any:
        own = stand_in(folder, self._watch.run.folder)
        if own.exists():
            return super().load(own, *args, **kwargs)
        extra = super().load(folder, *args, **kwargs)
        self._watched_record.loaded = os.fspath(folder)
        self._watch.write()
        return extra

    def save(self, folder: Any, *args: Any, **kwargs: Any) -> None:
        super().save(self._watch_target(folder), *args, **kwargs)

    def export(self, folder: Any, *args: Any, **kwargs: Any) -> None:
        super().export(self._watch_target(folder), *args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> None:
        return

    def prune(self, *args: Any, **kwargs: Any) -> None:
        return

    def _watch_call(self, batch: Any, loss: LossFunction | None) -> None:
        """Before whatever takes a batch. A step has one mark for all of its batches."""
        record = self._watched_record
        if len(record.steps) >= self._watch.orders.steps:
            return
        if not record.changed:
            self._watch_start()
        self._watched_batches.append((batch, loss))
        batches = [each for each, _ in self._watched_batches]
        record.batches[len(record.steps) :] = [mark_of(batches if len(batches) > 1 else batch)]
        self._watch.write()

    def _watch_update(self, result: StepResult) -> None:
        self._watched_calls += 1
        if self._watched_batches:
            self._watch_step(result)
            self._watched_batches = []
            self._watch.write()
        self._watch.stepped(self._watched_calls)

    def _watch_target(self, folder: Any) -> Path:
        self._watched_record.has_saved = True
        self._watch.write()
        return stand_in(folder, self._watch.run.folder)

    def _watch_start(self) -> None:
        record = self._watched_record
        given = self._watched_arguments
        model = torch_compat.uncompiled_module(given["model"])
        record.buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        takes_statistics = any(isinstance(module, BatchNorm | MoE) for module in model.modules())
        has_microbatches = given.get("microbatch_size") or "microbatches=" in str(given.get("layout"))
        record.has_own_statistics = takes_statistics and bool(has_microbatches)
        record.splits_always = given.get("split") == "always"
        record.precision = coarsest_precision(model, given.get("precision"), choose_device().type == "cuda")
        if self._watch.orders.role == "nudged":
            generator = torch.Generator().manual_seed(0)
            state = self.state_dict()
            for name, parameter in model.named_parameters():
                if parameter.is_floating_point() and name in state:
                    noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64, device="cpu")
                    state[name].copy_(state[name] * (1 + ROUNDINGS[record.precision].nudge * noise))
            self.load_state_dict(state)
        self._watch_weights()

    def _watch_step(self, result: StepResult) -> None:
        record = self._watched_record
        given = self._watched_arguments
        plan = self.plan
        if plan.rounds_activations and not record.is_lossy:
            record.is_lossy = True
            record.sync = layout_text(plan)
        calls = [(read_batch(batch), loss) for batch, loss in self._watched_batches]
        rows = sum(batch.samples for batch, _ in calls)
        self._watch_weights()
        record.steps.append(WatchedStep(result.loss, result.grad_norm, layout_text(plan), list(plan.shares), rows))
        for batch, loss in calls:
            if self._watch.orders.role == "alone" and not record.is_random:
                device = next(given["model"].parameters()).device
                objective = Objective(given["model"], loss or given.get("loss") or DefaultLoss(), device, None)
                record.is_random = is_random(objective, batch, given.get("microbatch_size"))

    def _watch_weights(self) -> None:
        tensors = {name: plain(value) for name, value in self.state_dict().items() if isinstance(value, Tensor)}
        sums = {name: checksum(tensor) for name, tensor in tensors.items()}
        changed = [name for name in tensors if sums[name] != self._watched_sums.get(name)]
        if self.is_main:  # Copies, since a file can't hold tied tensors.
            step = len(self._watched_record.changed)
            self._watch.run.store(self._watched_number, step, {name: tensors[name].clone() for name in changed})
        self._watched_record.changed.append(changed)
        self._watched_sums = sums


def _overrides(orders: WatchOrders, layout: object) -> dict[str, Any]:
    if orders.role == "fleet":
        return {}
    if orders.role != "spread":
        return {"layout": "data", "sync": Exact.name, "shares": None, "memory": None}
    unequal: dict[str, Any] = {"shares": list(range(2 * orders.ranks - 1, orders.ranks - 1, -1))}
    with contextlib.suppress(Error):  # A plan.
        options = parse_layout(layout)
        if not isinstance(options, Auto) and len(options.working_ranks(orders.ranks)) == orders.ranks:
            return unequal
    return unequal | {"layout": "data"}
