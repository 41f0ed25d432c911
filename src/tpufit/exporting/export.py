"""`export`: a run to a bundle that has been run and compared with the trained model."""

from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np

from tpufit.console import announce, say
from tpufit.data.columns import Arrays, Column, convert, flatten
from tpufit.errors import TpufitError
from tpufit.exporting.jax_program import write_jax_program
from tpufit.exporting.restoring import custom_objects, restored_model
from tpufit.exporting.verification import (
    FLOAT32_TOLERANCE,
    REDUCED_PRECISION_TOLERANCE,
    require_agreement,
)
from tpufit.files import PathLike, holds_files, staged_directory
from tpufit.inference.bundle import BUNDLE_FILE, KERAS_FILE, Bundle, write_bundle_manifest
from tpufit.inference.jax_runtime import JaxRuntime
from tpufit.job import Job
from tpufit.program.evaluation_steps import predict
from tpufit.run_record import RunRecord
from tpufit.training.model_record import Probe, read_probe


def export(run_dir: PathLike, bundle_dir: PathLike, *, job: Job | None = None) -> Bundle:
    """Write the run's model as a float32 bundle, replacing an earlier bundle there.

    Example:
        tpufit.export("runs/first", "bundle")
        tpufit.Predictor("bundle").predict(x)

    Args:
        job: The job that trained the run; needed only if its Keras config cannot rebuild the model.
    """
    run_dir, bundle_dir = Path(run_dir), Path(bundle_dir)
    record = RunRecord.read(run_dir)
    if holds_files(bundle_dir) and not (bundle_dir / BUNDLE_FILE).exists():
        raise TpufitError(
            "output-exists", f"{bundle_dir} exists and is not a bundle.", "Choose another folder."
        )
    with (
        # The CPU computes in true float32, and has room for a model that was sharded.
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        restored_model(run_dir, record, job) as (model, step),
        staged_directory(bundle_dir) as folder,
        announce("Exporting and checking"),
    ):
        if record.status != "finished":
            say(f"{run_dir} has not finished training; exporting its checkpoint of step {step}.")
        probe = read_probe(run_dir)
        inputs = {name: Column.of_batch(array).on_device() for name, array in probe.inputs.items()}
        batch = {name: convert(name, probe.inputs[name], c.dtype) for name, c in inputs.items()}
        expected = _outputs(model, batch)
        write_jax_program(folder, model, inputs)
        checks = {"jax": _check_program(folder, batch, expected)}
        if probe.step == step:
            checks["trained"] = _check_against_training(record, probe, expected)
        if (difference := _write_keras_file(folder, model, batch, expected)) is not None:
            checks["keras"] = difference
        outputs = {name: Column.of_batch(array) for name, array in expected.items()}
        write_bundle_manifest(folder, record, step, inputs, outputs, checks)
    return Bundle.open(bundle_dir)


def _outputs(model: keras.Model, batch: Arrays) -> Arrays:
    variables = (model.trainable_variables, model.non_trainable_variables)
    weights: Any = jax.tree.map(lambda variable: variable.value, variables)
    outputs = jax.jit(lambda weights, batch: predict(model, weights, batch))(weights, batch)
    return flatten(jax.tree.map(np.asarray, outputs), "outputs")


def _check_program(folder: Path, batch: Arrays, expected: Arrays) -> float:
    runtime = JaxRuntime(folder)
    what = "The exported program differs from the float32 model"
    return max(
        require_agreement(
            what,
            runtime.run({name: array[rows] for name, array in batch.items()}),
            {name: array[rows] for name, array in expected.items()},
            FLOAT32_TOLERANCE,
        )
        for rows in (slice(None), slice(1))
    )


def _check_against_training(record: RunRecord, probe: Probe, expected: Arrays) -> float:
    is_exact = record.precision == "float32" and probe.platform == "cpu"
    return require_agreement(
        "The restored model differs from what the trained model predicted",
        expected,
        probe.outputs,
        FLOAT32_TOLERANCE if is_exact else REDUCED_PRECISION_TOLERANCE,
    )


def _write_keras_file(
    folder: Path, model: keras.Model, batch: Arrays, expected: Arrays
) -> float | None:
    """Keep model.keras only if it loads again and agrees; the bundle works without it."""
    path = folder / KERAS_FILE
    try:
        keras.saving.save_model(model, path)
        loaded = keras.saving.load_model(path, custom_objects(), compile=False, safe_mode=False)
        return require_agreement("it differs", _outputs(loaded, batch), expected, FLOAT32_TOLERANCE)
    except Exception as error:  # Loading runs the user's layers, which may raise anything.
        path.unlink(missing_ok=True)
        reason = str(error).strip().partition("\n")[0][:300]
        say(f"The bundle has no {KERAS_FILE}, because Keras cannot reload this model: {reason}")
        return None
