"""`export`: a run to a bundle that has been run and compared with the trained model."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from tpufit.console import announce, say
from tpufit.errors import EXIT_NEGATIVE_VERDICT, TpufitError, import_extra, option, quoted
from tpufit.exporting.bundle_writer import BundleWriter
from tpufit.exporting.fold_mean import FoldMean, finished_folds
from tpufit.exporting.language_bundle import (
    base_of,
    is_language_model,
    is_scorer,
    require_adapter,
    write_language_bundle,
)
from tpufit.exporting.reference import Reference
from tpufit.exporting.standalone import is_as_released
from tpufit.files import PathLike, check_path, explaining_os_errors
from tpufit.inference.bundle import (
    BUNDLE_FILE,
    OWN_FILES,
    REQUIREMENTS_FILE,
    SAFETENSORS_FILE,
    SCRIPT_FILE,
    SOURCE_FILE,
    TRANSFORMERS_FOLDER,
    Bundle,
    language_checksums,
)
from tpufit.inference.held_tpu import exact_device
from tpufit.job import Job
from tpufit.models.building import tracing_portably
from tpufit.models.interface import Network
from tpufit.models.pretrained_folders import write_merged_beside
from tpufit.models.stored import read_model, restored_network
from tpufit.outputs import FolderKind, is_manifest, replacing_folder, temporary_folder
from tpufit.runs.folds import CV_FILE, CrossValidation, FoldsFolder
from tpufit.runs.record import RunRecord
from tpufit.runtime import cpu_kernels
from tpufit.runtime.collector import collecting_seldom
from tpufit.runtime.setup import enable_compile_cache
from tpufit.storage.mirrors import mirrored
from tpufit.storage.transfers import publishing
from tpufit.training.hosts import from_every_host, is_first_host
from tpufit.training.probe import read_probe
from tpufit.training.run_weights import read_weights


@collecting_seldom()
def export(
    run_dir: PathLike,
    bundle_dir: PathLike,
    *,
    onnx: bool = False,
    job: Job | None = None,
    merge: bool = False,
    base: PathLike | None = None,
    adapter_only: bool = False,
) -> Bundle:
    """Write the run's model as a float32 bundle, replacing an earlier bundle there.

    Example:
        tpufit.export("runs/first", "bundle", onnx=True)
        tpufit.Predictor("bundle").predict(x)

    Args:
        run_dir: A run, or a folder of folds, whose bundle gives the mean of their outputs.
        onnx: Add model.onnx, with which the bundle needs neither JAX nor Keras. If the model has
            no ONNX form, the rest is written and the error names the layer.
        job: The job that trained the run; needed only if the run cannot rebuild its model.
        merge: For a run with LoRA, also write the base with the adapter merged into it.
        base: For a run with LoRA, the folder of the base, if it is not where training found it.
        adapter_only: For a decoder that classifies texts with LoRA, leave the base out, and predict
            in transformers. That is the default from 1 B parameters up, unless `onnx` is set.
    """
    check_path("bundle_dir", bundle_dir)
    if job is not None and not isinstance(job, Job):
        raise TpufitError("bad-argument", f"job is {job!r:.200}.", "Pass a tpufit.Job.")
    for module in ("onnx", "onnxruntime") if onnx else ():
        import_extra(module, "onnx", "Exporting to ONNX")
    enable_compile_cache()  # Training has compiled the checks of the weights already.
    cpu_kernels.install()
    device = exact_device()
    check_path("The run directory", run_dir)
    with explaining_os_errors(), contextlib.ExitStack() as mirrors:
        folds = CrossValidation.read(run_dir) if FoldsFolder(run_dir).has(CV_FILE) else None
        runs = [
            _StoredRun(path, mirrors.enter_context(mirrored(path, must_exist=True)))
            for path in (finished_folds(folds) if folds else [run_dir])
        ]
        first = runs[0]
        require_adapter(first.model, run_dir, merge=merge, base=base, adapter_only=adapter_only)
        if is_language_model(first.record, first.model) or (
            (adapter_only or not onnx)
            and is_scorer(first.record, first.model, base, if_large=not adapter_only)
        ):
            _require_one_language_model(first.path, folds, onnx=onnx, job=job)
            return first.export_language_model(bundle_dir, device, merge=merge, base=base)
        if adapter_only:
            message = f"{run_dir} is no decoder that a recipe tuned on texts alone."
            raise TpufitError("bad-argument", message, f"Leave out {option('adapter_only')}.")
        if merge and folds:
            fix = f"Export one of them, as in: tpufit export {quoted(first.path)} bundle --merge"
            raise TpufitError("bad-argument", "Folds cannot be merged into one model.", fix)
        with (
            _staged_bundle(bundle_dir, first.folder.parent if folds else first.folder) as folder,
            announce("Exporting and checking"),
            jax.default_device(device),
            tracing_portably(),
            contextlib.ExitStack() as restored,
        ):
            networks = [restored.enter_context(run.restored(device, job, base)) for run in runs]
            if folds:
                _require_alike(runs)
                trained = max(map(_StoredRun.compare_with_training, runs, networks))
                # The mean is like no one trained model.
                probe = first.probe._replace(step=-1)
                names = (Path(run.path).name for run in runs)
                network = FoldMean(dict(zip(names, networks, strict=True)))
                writer = BundleWriter(folder, network, first.record, probe, first.step, device)
            else:
                writer = BundleWriter(
                    folder, networks[0], first.record, first.probe, first.step, device
                )
            why_no_onnx = writer.add_onnx() if onnx else None
            bundle = writer.finish(first.model)
            if merge:
                write_merged_beside(
                    folder, first.model, base_of(first.record, first.model, base)[1]
                )
            if folds:
                checks = bundle.checks | ({"trained": trained} if trained >= 0 else {})
                bundle = dataclasses.replace(
                    bundle, checks=checks, folds=len(runs), thresholds=folds.thresholds
                )
            bundle.write_manifest(folder)
    from_every_host(0)  # No host may go on to use the bundle before it is there.
    if why_no_onnx:
        raise TpufitError(
            "onnx-unsupported",
            f"There is no model.onnx, because {why_no_onnx}.",
            f"The rest of {bundle_dir} was written, and predicts with JAX.",
            EXIT_NEGATIVE_VERDICT,
        )
    return dataclasses.replace(bundle, path=Path(bundle_dir))


class _StoredRun:
    def __init__(self, path: PathLike, folder: Path) -> None:
        self.path, self.folder, self.record = path, folder, RunRecord.read(folder)
        self.model, self.probe, self.step = read_model(folder), read_probe(folder), 0

    def restored(
        self, device: Any, job: Job | None, base: PathLike | None
    ) -> contextlib.AbstractContextManager[Network]:
        weights, self.step = read_weights(self.folder, self.record, self.model, device, base=base)
        if self.record.status != "finished":
            _note_unfinished(self.path, self.record, self.step)
        source = job.model if job else None
        return restored_network(self.folder, self.record, self.model, weights, source)

    def export_language_model(
        self, bundle_dir: PathLike, device: Any, *, merge: bool, base: PathLike | None
    ) -> Bundle:
        record, model = self.record, self.model
        found = base_of(record, model, base) if (model.config or {}).get("adapter") else None
        with _staged_bundle(bundle_dir, self.folder) as folder, announce("Exporting and checking"):
            trained = read_weights(self.folder, record, model, device, with_base=False)
            if record.status != "finished":
                _note_unfinished(self.path, record, trained[1])
            bundle = write_language_bundle(
                folder, record, model, self.probe, trained, base=found, merge=merge
            )
            bundle.write_manifest(folder)
        from_every_host(0)
        return dataclasses.replace(bundle, path=Path(bundle_dir))

    def compare_with_training(self, network: Network) -> float:
        """-1 if training left no outputs to compare with."""
        if self.probe.step != self.step:
            return -1.0
        return Reference(network, self.record, self.probe).compare_with_training()


def _require_one_language_model(run: PathLike, folds: Any, *, onnx: bool, job: Job | None) -> None:
    if folds:
        fix = f"Export one of them, as in: tpufit export {quoted(run)} bundle"
        raise TpufitError("bad-argument", "A language model's folds do not go in one bundle.", fix)
    if onnx:
        message = "This model predicts in transformers, so its bundle has no ONNX file."
        raise TpufitError("bad-argument", message, f"Leave out {option('onnx')}.")
    if job is not None:
        say("The job is not used: the run holds what transformers needs.")


def _require_alike(runs: list[_StoredRun]) -> None:
    first = runs[0]
    for run, what in itertools.product(runs, ("features", "classes")):
        if getattr(run.record, what) != getattr(first.record, what):
            raise TpufitError(
                "run-mismatch",
                f"{run.path} has other {what} than {first.path}, so one bundle cannot hold both.",
                "Export each fold by itself, and give predict all the bundles.",
            )


@contextlib.contextmanager
def _staged_bundle(bundle_dir: PathLike, run_dir: Path) -> Iterator[Path]:
    """Every host of a slice does the work, since reading a checkpoint takes all; one keeps it."""
    if not is_first_host():
        with temporary_folder("bundle") as scratch:
            yield scratch
        return
    kind = FolderKind(
        name="bundle",
        manifest=BUNDLE_FILE,
        editable=(SCRIPT_FILE, REQUIREMENTS_FILE),
        recognise=_earlier_files,
    )
    with (
        publishing(bundle_dir, BUNDLE_FILE, replace=True) as target,
        replacing_folder(target, kind, [run_dir]) as folder,
    ):
        yield folder


def _earlier_files(old: Path, new: Path) -> dict[str, bool]:
    try:
        bundle = Bundle.open(old)
    except TpufitError:  # Exporting again is the way to mend a damaged one.
        is_ours = is_manifest(old / BUNDLE_FILE) or (old / SOURCE_FILE).exists()
        return dict.fromkeys(OWN_FILES if is_ours else (), False)
    found, fresh = language_checksums(old), Bundle.open(new)
    files = {name: found.get(name) == checksum for name, checksum in bundle.files.items()}
    files[BUNDLE_FILE] = (bundle.classes, bundle.heads) == (fresh.classes, fresh.heads)
    for name in (SCRIPT_FILE, REQUIREMENTS_FILE):
        files[name] = (old / name).is_file() and is_as_released(old / name)
    if "torch" in bundle.made_with:
        inner = (f"{TRANSFORMERS_FOLDER}/{name}" for name in ("config.json", SAFETENSORS_FILE))
        files |= dict.fromkeys((SAFETENSORS_FILE, *inner), True)
    return files


def _note_unfinished(run_dir: PathLike, record: RunRecord, step: int) -> None:
    say(f"{run_dir} has not finished training; exporting its checkpoint of step {step}.")
    if epochs := len(record.history.get("val_loss", ())):
        say(
            "  Recipes and callbacks go back to the best epoch only when training ends. To end it "
            f"now, train again with {option('epochs', epochs)}, then export."
        )
