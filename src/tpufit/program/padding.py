"""Find out whether a model's outputs for real rows depend on the padding beside them.

They do where rows meet: batch statistics at inference, or similarities within the batch.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def feels_padding(forward: Callable[[Any], Any], inputs: Any, rows: int) -> bool:
    """Run `forward` with the padding as it is and with zeros there, and compare the real rows."""
    blanked = jax.device_put(_blanked(inputs, rows), jax.tree.map(lambda a: a.sharding, inputs))
    # One at a time, and as a checksum, because the outputs may take much of a device's memory.
    first, second = (int(_checksum(forward(batch), rows)) for batch in (inputs, blanked))
    return first != second


@jax.jit
def _blanked(arrays: Any, rows: int) -> Any:
    def blank(array: jax.Array) -> jax.Array:
        is_real = jax.lax.broadcasted_iota(jnp.int32, array.shape, 0) < rows
        return jnp.where(is_real, array, jnp.zeros_like(array))

    return jax.tree.map(blank, arrays)


@jax.jit
def _checksum(outputs: Any, rows: int) -> jax.Array:
    arrays = jax.tree.leaves(_blanked(jax.tree.map(jnp.atleast_1d, outputs), rows))
    bits = [jnp.real(array).astype(jnp.float32).view(jnp.uint32) for array in arrays]
    return sum((array.sum(dtype=jnp.uint32) for array in bits), jnp.uint32(0))
