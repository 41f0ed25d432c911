"""Run a bundle's `jax.export` program. Needs JAX, but neither Keras nor the model's code."""

from pathlib import Path

import jax
import jax.export
import numpy as np

from tpufit.data.columns import Arrays
from tpufit.inference.bundle import JAX_PROGRAM_FILE, JAX_WEIGHTS_FILE


class JaxRuntime:
    def __init__(self, folder: Path) -> None:
        exported = jax.export.deserialize(bytearray((folder / JAX_PROGRAM_FILE).read_bytes()))
        self._call = jax.jit(exported.call)
        with np.load(folder / JAX_WEIGHTS_FILE) as stored:
            self._weights = jax.device_put([stored[f"arr_{i}"] for i in range(len(stored))])

    def run(self, batch: Arrays) -> Arrays:
        return {name: np.asarray(array) for name, array in self._call(self._weights, batch).items()}
