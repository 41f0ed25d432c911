"""`Job.init_from`: read the weights of a run, a bundle or a file, and start a model from them."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpufit.columns import with_roles
from tpufit.console import announce, say
from tpufit.data.indexed import Subset
from tpufit.errors import TpufitError, option, quoted
from tpufit.files import explaining_os_errors
from tpufit.findings import some_of
from tpufit.inference.bundle import BUNDLE_FILE, JAX_WEIGHTS_FILE, SAFETENSORS_FILE, Bundle
from tpufit.inference.full_install import local_path
from tpufit.inference.held_tpu import exact_device
from tpufit.job import Job
from tpufit.models.interface import Model, Part
from tpufit.models.saved import saved_bundle, saved_run
from tpufit.models.stored import read_model
from tpufit.models.transfer import Saved, Transfer, parts_of_names
from tpufit.models.weight_files import read_tensors
from tpufit.program.workload import Workload
from tpufit.runs.folds import CV_FILE, HELD_OUT_FILE, CrossValidation, FoldsFolder, HeldOut
from tpufit.runs.notes import RunNotes
from tpufit.runs.record import RUN_FILE, START_KEY, RunRecord
from tpufit.storage import mirrors
from tpufit.training.fold_jobs import ids_of
from tpufit.training.run_directory import has_checkpoints
from tpufit.training.run_weights import read_weights

_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".tar")
_FOLDER_FILES = (SAFETENSORS_FILE, "pytorch_model.bin")


@dataclasses.dataclass(frozen=True)
class Start:
    """Weights to start from, with what is known of the outputs that they were trained for."""

    path: str
    fingerprint: str
    saved: Saved
    classes: Sequence[str] | None = None
    features: dict[str, Any] | None = None
    # Those of the recipe, if it is a run that has them.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


def open_start(job: Job, run_dir: Path, origin: Path, continued: RunRecord | None) -> Start | None:
    """None if the job has none, or if the run in `origin` has weights of its own by now."""
    if (path := job.init_from) is None:
        return None
    name = os.fspath(path).rstrip("/") or os.fspath(path)
    if continued is not None and _has_weights(origin, continued):
        _require_same_start(name, origin, continued)
        return None
    is_fold = re.fullmatch(r"fold\d+", run_dir.name) is not None
    if FoldsFolder(name).has(CV_FILE):
        name = _fold_for(job.validation, name, run_dir.name)
    elif is_fold and Path(name).name != run_dir.name:
        say(f"Warning: if {name} has seen this fold's validation data, its score will be too high.")
    start, own = read_start(name), getattr(job.model, "settings", {})
    if isinstance(own, dict) and own.get("backbone", "") == start.settings.get("backbone"):
        are_new = {(each.get("weights") or "").lower() == "none" for each in (start.settings, own)}
        if len(are_new) > 1 and not own["backbone"].startswith("small"):
            say(
                f"Warning: only one of the two stages has {option('weights', 'none')}. A recipe "
                "scales pretrained features otherwise, so the saved head will be off at first."
            )
    return start


def read_start(name: str) -> Start:
    with _located(name) as source, announce(f"Reading the weights of {name}"):
        return Start(name, _fingerprint(source), *_read(source))


def _fold_for(validation: Any, name: str, own_name: str) -> str:
    """The fold in the folder `name` that trained on none of `validation`."""
    folder, record = FoldsFolder(name), CrossValidation.read(name)
    if not record.finished:
        message = f"The folds in {name} are not finished."
        raise TpufitError("bad-argument", message, "Run their command again to finish them.")
    if not isinstance(validation, Subset):
        raise TpufitError(
            "bad-argument",
            f"{name} holds {len(record.folds)} models, and this job is no fold.",
            f"Pass {option('folds', len(record.folds))}, or name one of them, such as "
            f"{quoted(folder.fold(record.folds[0]))}.",
        )
    held = {n: HeldOut.read(folder.local(f"fold{n}/{HELD_OUT_FILE}")) for n in record.folds}
    ids = ids_of(validation)
    # Files in different folders may share an id, so the rows come first.
    for number, part in held.items():
        if np.array_equal(part.rows, validation.indices) and np.array_equal(part.ids, ids):
            return folder.fold(number)
    holding = [number for number, part in held.items() if np.isin(ids, part.ids).any()]
    if len(holding) == 1:
        return folder.fold(holding[0])
    if not holding:  # They trained on other data, so any will do.
        return folder.fold(next((n for n in held if own_name == f"fold{n}"), record.folds[0]))
    raise TpufitError(
        "weights-mismatch",
        f"The folds of {name} are not these: each has trained on some of this validation data, "
        "so the scores would be too high.",
        f"Pass {option('folds', len(held))} or a {option('fold')} of them, with the same examples "
        f"and labels. If {name} is of other data with the same ids, name one of its folds.",
    )


def start_identity(start: Start | None, origin: Path, run: RunRecord | None) -> dict[str, Any]:
    """What a run remembers of its start. Once it has a checkpoint, the job need not repeat it."""
    own = run.identity.get(START_KEY) if run else None
    if start is None:
        return {START_KEY: own} if own and run and _has_weights(origin, run) else {}
    is_same = own is not None and own["fingerprint"] == start.fingerprint
    return {START_KEY: own if is_same else {"path": start.path, "fingerprint": start.fingerprint}}


def _has_weights(run_dir: Path, record: RunRecord) -> bool:
    return has_checkpoints(run_dir) or record.final_step is not None


def _require_same_start(name: str, run_dir: Path, record: RunRecord) -> None:
    """The source may be gone by now, or lie elsewhere on another machine."""
    own = record.identity.get(START_KEY)
    is_same = own is not None
    if own is not None and own["path"] != name:
        with contextlib.suppress(TpufitError), _located(_same_fold(name, own["path"])) as source:
            is_same = _fingerprint(source) == own["fingerprint"]
    if not is_same:
        began = f"from {own['path']}" if own else f"without {option('init_from')}"
        raise TpufitError(
            "run-mismatch",
            f"{run_dir} was started {began}, so it cannot start from {name}.",
            f"Nothing in {run_dir} was changed. Train the new stage into a new folder.",
        )
    say(f"{name} is not read: the run has weights of its own by now.")


def _same_fold(name: str, earlier: str) -> str:
    folder = FoldsFolder(name)
    return folder.address(Path(earlier).name) if folder.has(CV_FILE) else name


@contextlib.contextmanager
def _located(name: str) -> Iterator[Path]:
    """A run's folder, a bundle's folder or a file."""
    with explaining_os_errors(), contextlib.ExitStack() as stack:
        is_file = name.lower().endswith(_SUFFIXES)
        path = None if is_file else stack.enter_context(mirrors.mirrored(name))
        if path is None or not (path / RUN_FILE).is_file():
            path = local_path(name).expanduser()
        files = (RUN_FILE, BUNDLE_FILE, *_FOLDER_FILES)
        found = next((file for file in files if (path / file).is_file()), None)
        if found is None and not (is_file and path.is_file()):
            raise _not_weights(name, path)
        yield path / found if found in _FOLDER_FILES else path


def _not_weights(name: str, path: Path) -> TpufitError:
    seen = "is no run, bundle or file of PyTorch weights" if path.exists() else "does not exist"
    fix = f"Pass a run, a bundle, or a file that ends in {', '.join(_SUFFIXES[:4])}."
    if inside := sorted(file.parent.name for file in path.glob(f"*/{RUN_FILE}")):
        fix = f"Name one of the runs in it, such as {quoted(Path(name, inside[0]))}."
    return TpufitError("bad-argument", f"{option('init_from')} is {name}, which {seen}.", fix)


def _fingerprint(source: Path) -> str:
    if (source / RUN_FILE).is_file():
        return RunRecord.read(source).id
    if source.is_dir():
        return Bundle.open(source).files.get(JAX_WEIGHTS_FILE, "")
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(source: Path) -> tuple[Any, ...]:
    """The fields of a `Start` from `saved` on."""
    if source.is_file():
        return Saved(parts_of_names(read_tensors(source)), is_torch=True), None
    device = exact_device()
    if not (source / RUN_FILE).is_file():
        if (bundle := Bundle.open(source)).folds:
            message = f"{source} is the mean of {bundle.folds} models, and not one to start from."
            raise TpufitError("bad-argument", message, "Pass the folds that it was exported from.")
        if bundle.language_model:
            fix = f"Pass its run, or name its transformers/ folder as {option('backbone')}."
            raise TpufitError("bad-argument", f"{source} is a language model's bundle.", fix)
        return saved_bundle(bundle, device), bundle.classes, bundle.features
    record, stored = RunRecord.read(source), read_model(source)
    weights, step = read_weights(source, record, stored, device)
    if record.status != "finished":
        say(f"Warning: {mirrors.address(source)} has not finished; its weights are of step {step}.")
    saved, notes = (
        saved_run(source, record, stored, weights, device),
        RunNotes.read(source, record.id),
    )
    return saved, record.classes, record.features, notes.settings if notes else {}


def start_from(start: Start, model: Model, workload: Workload) -> None:
    """Set the variables that `start` has weights for, and say which those are."""
    inputs = with_roles(workload.columns, "x")
    head = model.head(workload.columns, workload.batch_size)
    transfer = Transfer(start.saved, model.parts(), set(map(id, head)), "torch" in model.versions)
    variables = [variable for group in model.weight_variables for variable in group]
    transfer.match(variables, of_images=any(len(c.shape) > 2 for c in inputs.values()))
    about_head = _settle_head(transfer, start, workload)
    if not transfer.is_substantial:
        raise _unrelated(start, transfer)
    model.start_from([(fill.variable, fill.array) for fill in transfer.fills.values()])
    layers, missing = sum(part.is_learnt for part in transfer.parts), transfer.missing
    lines = [
        f"Starting from {start.path}: loaded {layers - len(missing):,} of {layers:,} layers, "
        f"{transfer.count(loaded=True):,} of {transfer.count():,} weights.",
        about_head,
    ]
    heads, trained = set(map(id, transfer.head_parts)), set(map(id, model.variables.trainable))
    if fresh := [part for part in missing if id(part) not in heads]:
        lines.append(f"Not loaded, as it has nothing that fits: {_some(fresh)}.")
    stuck = [part for part in fresh if trained.isdisjoint(map(id, part.tensors.values()))]
    if stuck and workload.freeze:
        lines.append(f"Warning: under {option('freeze')}, {_some(stuck)} will learn nothing.")
    if unused := transfer.unused:
        lines.append(f"Its layers that are not used: {_some(unused)}.")
    if transfer.resampled:
        lines.append(f"Resampled to the new size: {some_of(transfer.resampled)}.")
    words = [(spec or {}).get("tokenizer") for spec in (start.features, workload.data.features)]
    if all(words) and words[0] != words[1]:
        lines.append(f"Warning: it learnt the tokens of {words[0]}, and these are of {words[1]}.")
    say("\n  ".join(filter(None, lines)))


def _settle_head(transfer: Transfer, start: Start, workload: Workload) -> str | None:
    """A head of the right shape may still be for other classes. Return what became of it."""
    if not transfer.head:
        return None
    names = _some([part for part in transfer.head_parts if part.is_learnt])
    data = workload.data
    old, new = _outputs(start.classes, start.features), _outputs(data.classes, data.features)
    tasks = [(spec or {}).get("task") for spec in (start.features, data.features)]
    reason = None
    if all(tasks) and tasks[0] != tasks[1]:
        reason = f"the saved one is for the task {tasks[0]}, and this one for {tasks[1]}"
    elif old and new and sorted(old) != sorted(new):
        reason = f"the saved one predicts {some_of(old)}, and this one {some_of(new)}"
    elif not transfer.has_head:
        reason = "no saved layer has its place and shape"
    elif old and new and old != new:
        if transfer.reorder_head([old.index(name) for name in new]):
            return f"The head ({names}) is loaded, with its classes put into this data's order."
        reason = "the classes are in another order"
    if reason:
        transfer.drop_head()
        return f"A new head ({names}): {reason}."
    if fresh := [p for p in transfer.head_parts if p.is_learnt and not transfer.covers(p)]:
        transfer.drop_head(constants_only=True)
        return f"A new head for some outputs ({_some(fresh)}); the others' is loaded."
    if bool(old) == bool(new):
        return f"The head ({names}) is loaded too."
    return (
        f"Warning: the head ({names}) is loaded by its shape alone, as only one side names its "
        f"outputs. They are taken to be {some_of(old or new)}, in that order."
    )


def _outputs(classes: Sequence[str] | None, features: dict[str, Any] | None) -> list[str]:
    is_regression = features is not None and features.get("task") == "regression"
    return list(features.get("targets") or ()) if features and is_regression else [*(classes or ())]


def _unrelated(start: Start, transfer: Transfer) -> TpufitError:
    fix = f"Use the network that they are for; in a recipe, pass the same {option('backbone')}."
    if "recipe" in start.settings:
        fix += f" It was {start.settings.get('backbone')}."
    if transfer.is_torch != start.saved.is_torch:
        kinds = ("Keras", "PyTorch") if transfer.is_torch else ("PyTorch", "Keras")
        fix += " They are {}'s and the model is {}'s, so layers pair only by name.".format(*kinds)
    elif start.saved.is_flat:
        fix += " Their layers are unknown, so the model must be the same but for its sizes."
    has = "" if start.saved.is_flat else f"It has {_some(start.saved.parts, True)}; "
    return TpufitError(
        "weights-mismatch",
        f"{start.path} fits only {transfer.count(loaded=True):,} of the model's "
        f"{transfer.count():,} weights. {has}the model has {_some(transfer.parts, True)}.",
        fix,
    )


def _some(parts: Sequence[Part], with_shapes: bool = False) -> str:
    def describe(part: Part) -> str:
        shape = list(next(iter(part.tensors.values())).shape)
        return (part.name or next(iter(part.tensors))) + (f" {shape}" if with_shapes else "")

    return some_of([*map(describe, parts)])
