"""Bring back a run's model, in float32, with its trained weights."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import keras
from jax.sharding import SingleDeviceSharding

from tpufit.data.columns import columns_from_json, unflatten
from tpufit.errors import TpufitError
from tpufit.job import Job
from tpufit.program.building import call_builder, global_precision
from tpufit.program.state import abstract, write_variables
from tpufit.run_record import CHECKPOINTS_FOLDER, FINAL_FOLDER, MODEL_FILE, RunRecord
from tpufit.runtime.keras_internals import all_layers, refresh_derived_state
from tpufit.training.checkpoints import Checkpoints
from tpufit.training.model_record import builders

_MIXED_POLICIES = ("mixed_bfloat16", "mixed_float16")


@contextlib.contextmanager
def restored_model(
    run_dir: Path, record: RunRecord, job: Job | None
) -> Iterator[tuple[keras.Model, int]]:
    """The model and the step of its weights. A model that the user holds is left as it was."""
    with global_precision("float32"):
        model = _rebuild(run_dir, record, job)
    variables = (model.trainable_variables, model.non_trainable_variables)
    values = jax.tree.map(lambda variable: variable.value, variables)
    policies = [(layer, layer.dtype_policy) for layer in all_layers(model)]
    try:
        for layer, policy in policies:
            if policy.name in _MIXED_POLICIES:
                layer.dtype_policy = "float32"
        step = _load_weights(run_dir, record, variables)
        refresh_derived_state(model)
        yield model, step
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy
        write_variables(variables, values)
        refresh_derived_state(model)


def custom_objects() -> dict[str, Any]:
    """Every layer class that this process has defined outside Keras, the newest of each name."""
    found, waiting = {}, [keras.Layer]
    while waiting:
        for subclass in waiting.pop(0).__subclasses__():
            waiting.append(subclass)
            if subclass.__module__.partition(".")[0] != "keras":
                found[subclass.__name__] = subclass
    return {name: found[name] for name in found if not hasattr(keras.layers, name)}


def _rebuild(run_dir: Path, record: RunRecord, job: Job | None) -> keras.Model:
    """From the job if there is one, else from the stored config, else from what trained it."""
    if job is not None:
        return _from_builder(job.model, record)
    try:
        config = _in_float32(json.loads((run_dir / MODEL_FILE).read_text()))
        # A run is the user's own work, so its Lambda layers are trusted.
        model = keras.saving.deserialize_keras_object(config, custom_objects(), safe_mode=False)
        return _traced(model, record)
    except Exception as error:  # Rebuilding runs the user's layers, which may raise anything.
        if record.id in builders:
            with contextlib.suppress(TpufitError):
                return _from_builder(builders[record.id], record)
        raise TpufitError(
            "cannot-rebuild",
            f"The model of {run_dir} cannot be rebuilt from its Keras config: {str(error)[:400]}",
            "Pass the job that trained it: tpufit.export(run, bundle, job=job), "
            "or tpufit export RUN BUNDLE --job file.py:job.",
        ) from error


def _from_builder(builder: Any, record: RunRecord) -> keras.Model:
    if isinstance(builder, keras.Model):
        return _traced(builder, record)
    classes = tuple(record.classes) if record.classes else None
    return _traced(call_builder(builder, columns_from_json(record.columns), classes, True), record)


def _traced(model: keras.Model, record: RunRecord) -> keras.Model:
    """Call the model on shapes, which builds it and shows that it is the run's."""
    inputs = {
        name: keras.KerasTensor((2, *column.shape), column.dtype)
        for name, column in columns_from_json(record.columns).items()
    }
    model(unflatten(inputs, "x"))
    for group in ("trainable", "non_trainable"):
        shapes = [f"{v.dtype}{list(v.shape)}" for v in getattr(model, f"{group}_variables")]
        if shapes != (stored := record.identity["model"][f"{group} variables"]):
            raise TpufitError(
                "run-mismatch",
                f"The run has {group} variables {stored!s:.300}; this model has {shapes!s:.300}.",
                "Pass the job that trained the run.",
            )
    return model


def _in_float32(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: _in_float32(value) for key, value in config.items()}
    if isinstance(config, list):
        return [_in_float32(value) for value in config]
    return "float32" if config in _MIXED_POLICIES else config


def _load_weights(run_dir: Path, record: RunRecord, variables: Any) -> int:
    folder = run_dir / (CHECKPOINTS_FOLDER if record.final_step is None else FINAL_FOLDER)
    host = SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
    with Checkpoints(folder, read_only=True) as checkpoints:
        step = checkpoints.latest_step()
        if step is None:
            raise TpufitError(
                "no-checkpoint", f"{run_dir} has no checkpoint yet.", "Train it before exporting."
            )
        wanted = abstract(variables, jax.tree.map(lambda _: host, variables))
        write_variables(variables, checkpoints.restore_weights(step, wanted))
    return step
