"""What a run keeps so that its model can be rebuilt and checked later, without the job."""

import io
import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import keras
import numpy as np

from tpufit.data.arrays import ArraySource
from tpufit.data.columns import Arrays, flatten, unflatten, with_roles
from tpufit.files import write_atomically
from tpufit.program.program import Program
from tpufit.run_record import MODEL_FILE, PROBE_FILE
from tpufit.training.run import Run

_PROBE_EXAMPLES = 5
_RECENT_BUILDERS = 32

# For models that their config cannot rebuild, export falls back on what this process trained.
builders: dict[str, Callable[..., Any]] = {}


class Probe(NamedTuple):
    """A few inputs, and what the trained model made of them at `step` (none before the end)."""

    inputs: Arrays
    outputs: Arrays
    step: int
    platform: str


def remember_builder(run_id: str, model_or_builder: Any) -> None:
    is_model = isinstance(model_or_builder, keras.Model)
    builders[run_id] = weakref.ref(model_or_builder) if is_model else model_or_builder
    if len(builders) > _RECENT_BUILDERS:
        del builders[next(iter(builders))]


def write_architecture(run_dir: Path, model: keras.Model) -> None:
    try:
        config = keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        text = json.dumps(config)
    except (NotImplementedError, TypeError, ValueError):
        return  # Such a model trains all the same, and export asks for its builder.
    write_atomically(run_dir / MODEL_FILE, text.encode())


def write_probe(run_dir: Path, program: Program, finished: Run | None = None) -> None:
    source = program.workload.validation or program.workload.data
    arrays = with_roles(source.first(_PROBE_EXAMPLES), "x")
    if finished is not None:
        outputs = finished.predict(ArraySource(unflatten(arrays, "x")))
        arrays |= flatten(outputs, "outputs")
    content = io.BytesIO()
    notes: dict[str, Any] = {
        "step": finished.step if finished else -1,
        "platform": jax.default_backend(),
    }
    np.savez(content, **notes, **arrays)
    if jax.process_index() == 0:
        write_atomically(run_dir / PROBE_FILE, content.getvalue())


def read_probe(run_dir: Path) -> Probe:
    with np.load(run_dir / PROBE_FILE) as stored:
        arrays = dict(stored)
    inputs, outputs = with_roles(arrays, "x"), with_roles(arrays, "outputs")
    return Probe(inputs, outputs, int(arrays["step"]), str(arrays["platform"]))
