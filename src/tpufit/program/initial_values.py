"""Give a variable its value where it is to live, with the same numbers under any sharding."""

import functools
from typing import Any

import jax
import keras
import numpy as np

from tpufit.runtime import deferred

# Each device can compute its own part of what these make.
_ELEMENTWISE = (
    keras.initializers.Zeros,
    keras.initializers.Ones,
    keras.initializers.RandomNormal,
    keras.initializers.RandomUniform,
    keras.initializers.TruncatedNormal,
    keras.initializers.VarianceScaling,
)


def initial_value(variable: Any, sharding: Any) -> jax.Array:
    """The value of a deferred variable. Only one that is small or custom is ever whole."""
    source = deferred.source_of(variable)
    is_elementwise = isinstance(source, _ELEMENTWISE) and deferred.is_repeatable(source)
    if not (is_elementwise and deferred.is_large(variable)):
        return put(deferred.whole_value(variable), sharding)
    settings = tuple(
        (name, tuple(value) if isinstance(value, list) else value)
        for name, value in vars(source).items()
        if "seed" not in name
    )
    kind: Any = type(source)
    generate = _generator(kind, settings, tuple(variable.shape), variable.dtype, sharding)
    return generate(np.array([getattr(source, "seed", 0) % 2**32, 0], np.uint32))


def put(value: Any, sharding: Any, *, may_alias: bool = False) -> jax.Array:
    """Lay out `value`, which is global already or the same in every process."""
    if sharding.is_fully_addressable or not getattr(value, "is_fully_addressable", True):
        return jax.device_put(value, sharding, may_alias=may_alias)
    # device_put would send the whole value to every other process, only to compare it.
    whole = np.asarray(value)
    return jax.make_array_from_callback(whole.shape, sharding, lambda part: np.array(whole[part]))


@functools.lru_cache(maxsize=64)
def _generator(kind: Any, settings: Any, shape: tuple[int, ...], dtype: str, sharding: Any) -> Any:
    """The seed is an argument, so that variables which are alike share one compile."""

    def generate(seed: jax.Array) -> jax.Array:
        initializer = object.__new__(kind)
        vars(initializer).update(settings, seed=seed)
        return initializer(shape, dtype=dtype)

    return jax.jit(generate, out_shardings=sharding)
