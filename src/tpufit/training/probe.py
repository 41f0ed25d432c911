"""probe.npz: a few inputs and the trained model's outputs, against which a bundle is checked."""

import contextlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tpufit.columns import Arrays, Column, flatten, with_roles
from tpufit.data.arrays import ArraySource
from tpufit.data.mask_windows import masks_in_windows
from tpufit.data.source import BatchLayout
from tpufit.files import damaged, write_atomically
from tpufit.models.interface import abstract
from tpufit.program.program import Program
from tpufit.program.workload import Workload
from tpufit.runs.record import PROBE_FILE
from tpufit.training.run import Run

_PROBE_EXAMPLES = 5
_MOST_PROBE_BYTES = 32 << 20


class ProbeBatch(NamedTuple):
    """A few inputs, and what the trained model made of them at `step` (none before the end)."""

    inputs: Arrays
    outputs: Arrays
    step: int
    platform: str


def write_probe(run_dir: Path, inputs: Arrays, finished: Run | None = None) -> None:
    arrays = dict(inputs)
    step = -1
    if finished is not None:
        # A model with its own train_step need not be able to predict.
        with contextlib.suppress(Exception):
            arrays |= flatten(finished._predicted(ArraySource.of_inputs(arrays))[0], "outputs")
            step = finished.step
    stored: dict[str, Any] = {
        name: array.astype("float32") if array.dtype.name == "bfloat16" else array
        for name, array in arrays.items()
    }
    content = io.BytesIO()
    np.savez(content, step=step, platform=jax.default_backend(), **stored)
    if jax.process_index() == 0:
        write_atomically(run_dir / PROBE_FILE, content.getvalue())


def input_columns(trained: Mapping[str, Column], probed: Arrays) -> dict[str, Column]:
    """The probe is validation data where there is any, whose size an augmentation may change."""
    columns = {}
    for name, array in probed.items():
        column = trained[name].on_device()
        shape = column.shape if column.bucketed else array.shape[1:]
        dtype = "float32" if column.dtype == "bfloat16" else column.dtype
        columns[name] = Column(shape, dtype, column.bucketed)
    return columns


def read_probe(run_dir: Path) -> ProbeBatch:
    try:
        with (run_dir / PROBE_FILE).open("rb") as file, np.load(file) as stored:
            arrays = dict(stored)
        inputs, outputs = with_roles(arrays, "x"), with_roles(arrays, "outputs")
        return ProbeBatch(inputs, outputs, int(arrays["step"]), str(arrays["platform"]))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise damaged("run", run_dir / PROBE_FILE, f"it cannot be read ({error})") from error


def probe_inputs(program: Program) -> Arrays:
    workload = program.workload
    example_bytes = sum(column.nbytes for column in with_roles(workload.columns, "x").values())
    count = min(_PROBE_EXAMPLES, max(2, _MOST_PROBE_BYTES // max(1, example_bytes)))
    source = workload.validation or masks_in_windows(workload.data, workload.columns)
    if source is workload.data and any(column.is_ragged for column in source.columns.values()):
        return _augmented_inputs(workload, count)  # Volumes of many sizes, trained on as crops.
    arrays = with_roles(source.first(count), "x")
    if all(array.shape[1:] == workload.columns[name].shape for name, array in arrays.items()):
        return arrays
    if workload.validation is None and workload.augment is not None:
        try:
            weights = abstract(program.variables.weights)
            jax.eval_shape(program.model.predict, weights, arrays)
        except (ValueError, TypeError):  # It takes only what the augmentation has cropped.
            return _augmented_inputs(workload, count)
    return arrays


def _augmented_inputs(workload: Workload, count: int) -> Arrays:
    layout = BatchLayout.whole(count)
    batch = next(workload.data.shuffled(layout, workload.seed, augment=workload.augment))
    return {name: np.array(array) for name, array in with_roles(batch.arrays, "x").items()}
