"""Write a model as a `jax.export` program for CPU, CUDA and TPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.export
import keras
import numpy as np

from tpufit.data.columns import Column, flatten
from tpufit.errors import EXIT_NEGATIVE_VERDICT, TpufitError
from tpufit.inference.bundle import JAX_PROGRAM_FILE, JAX_WEIGHTS_FILE
from tpufit.program.evaluation_steps import predict

_PLATFORMS = ("cpu", "cuda", "tpu")


def write_jax_program(folder: Path, model: keras.Model, inputs: Mapping[str, Column]) -> None:
    """The program maps (weights, named inputs) to named outputs, at any batch size.

    Weights are arguments: as constants they would slow every compile and cap the model at 2 GB.
    """
    trainable = len(model.trainable_variables)
    weights = [
        np.asarray(v.value) for v in model.trainable_variables + model.non_trainable_variables
    ]

    def serve(weights: list[Any], batch: dict[str, Any]) -> dict[str, Any]:
        return flatten(predict(model, (weights[:trainable], weights[trainable:]), batch), "outputs")

    (rows,) = jax.export.symbolic_shape("batch")
    batch = {name: jax.ShapeDtypeStruct((rows, *c.shape), c.dtype) for name, c in inputs.items()}
    try:
        exported = jax.export.export(jax.jit(serve), platforms=_PLATFORMS)(weights, batch)
    except Exception as error:  # Tracing runs the user's layers, which may raise anything.
        raise TpufitError(
            "export-platform",
            f"The model cannot be exported for CPU, CUDA and TPU with a dynamic batch: {error}",
            "Use keras.ops in custom layers, and keep the batch size out of Python conditions.",
            EXIT_NEGATIVE_VERDICT,
        ) from error
    (folder / JAX_PROGRAM_FILE).write_bytes(exported.serialize())
    np.savez(folder / JAX_WEIGHTS_FILE, *weights)
