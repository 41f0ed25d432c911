"""The numbers of Keras's random initializers, without a compile for each shape of variable.

JAX computes each random number from the key and its place in the flattened array. So an array is
the beginning of any longer one with its key, and two lengths serve all the small variables.
"""

import math
from typing import Any

import jax
import keras
import numpy as np

from tpufit.models.keras.internals import fans

_LENGTHS = (1 << 14, 1 << 18)
_WHATEVER_THE_SHAPE = (
    keras.initializers.RandomNormal,
    keras.initializers.RandomUniform,
    keras.initializers.TruncatedNormal,
)


def drawn(initializer: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """`initializer(shape, dtype)` bit for bit, for one of Keras's own with a fixed seed."""
    size = math.prod(shape)
    length = next((length for length in _LENGTHS if size <= length), None)
    of_row = _for_one_row(initializer, shape)
    if length is None or of_row is None or not _draws_by_place():
        return initializer(shape, dtype=dtype)
    return np.asarray(of_row((1, length), dtype=dtype))[0, :size].reshape(shape).copy()


def _for_one_row(initializer: Any, shape: tuple[int, ...]) -> Any:
    """An initializer that spreads one row as this one spreads `shape`, if there is any."""
    if type(initializer) in _WHATEVER_THE_SHAPE:
        # A mean or a bound for each column is broadcast against the true shape.
        return None if any(map(np.ndim, vars(initializer).values())) else initializer
    if type(initializer).__call__ is not keras.initializers.VarianceScaling.__call__:
        return None
    fan_in, fan_out = fans(initializer, shape)
    fan = {"fan_in": fan_in, "fan_out": fan_out}.get(initializer.mode, (fan_in + fan_out) / 2)
    return keras.initializers.VarianceScaling(
        initializer.scale / max(1.0, fan), "fan_in", initializer.distribution, initializer.seed
    )


def _draws_by_place() -> bool:
    settings = jax.config.values
    is_threefry = settings["jax_default_prng_impl"] == "threefry2x32"
    return is_threefry and bool(settings.get("jax_threefry_partitionable", True))
