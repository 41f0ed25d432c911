"""Checksum arrays and look for NaN where the arrays are, so that only a few bytes move."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# XLA's CPU runtime can deadlock once 32 programs with collectives are queued.
_QUEUED_AT_ONCE = 16


class Survey(NamedTuple):
    checksum: int
    has_nan: bool
    has_infinity: bool


def survey(arrays: Sequence[Any]) -> list[Survey]:
    rows = []
    for start in range(0, len(arrays), _QUEUED_AT_ONCE):
        queued = [
            _on_host(array) if isinstance(array, np.ndarray) else _on_device(_once(array))
            for array in arrays[start : start + _QUEUED_AT_ONCE]
        ]
        rows += [np.asarray(result).tolist() for result in queued]
    return [Survey(checksum, bool(nan), bool(infinity)) for checksum, nan, infinity in rows]


def _once(array: jax.Array) -> jax.Array:
    return array.addressable_shards[0].data if array.is_fully_replicated else array


@jax.jit
def _on_device(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    bits = array if array.dtype == bool else array.view(f"uint{8 * min(array.dtype.itemsize, 4)}")
    # An integer sum is the same in any order, and so under any sharding.
    checksum = bits.sum(dtype=jnp.uint32)
    return jnp.stack([checksum, jnp.isnan(array).any(), jnp.isinf(array).any()])


def _on_host(array: np.ndarray) -> list[int]:
    checksum = np.ascontiguousarray(array).view(np.uint8).sum(dtype=np.uint32)
    return [int(checksum), int(np.isnan(array).any()), int(np.isinf(array).any())]
