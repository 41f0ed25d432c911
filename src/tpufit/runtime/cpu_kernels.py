"""Have JAX use the rewrites of `cpu_convolutions` wherever it lowers a program for a CPU.

That comes after tracing and differentiation. So it serves every framework, each gradient gets the
form that suits it, and jaxprs and the code for other platforms stay as they are.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jax._src.interpreters import mlir as private_mlir
from jax.extend.core import primitives
from jax.interpreters import mlir

from tpufit.runtime.cpu_convolutions import (
    quicker_convolution,
    quicker_max_pool,
    quicker_pool_gradient,
    sound_convolution,
)

_DTYPES = ("float32", "bfloat16", "float16")
_wants_stock = contextvars.ContextVar("wants_stock", default=False)


@functools.cache
def install() -> None:
    _prefer(primitives.conv_general_dilated_p, quicker_convolution, sound_convolution)
    _prefer(primitives.reduce_window_max_p, quicker_max_pool)
    _prefer(primitives.select_and_scatter_add_p, quicker_pool_gradient)


@contextlib.contextmanager
def stock_kernels() -> Iterator[None]:
    """Lower as JAX would, for a CPU's program that stands in for an accelerator's."""
    token = _wants_stock.set(True)
    try:
        yield
    finally:
        _wants_stock.reset(token)


def _prefer(primitive: Any, *finders: Callable[..., Any]) -> None:
    try:
        rules = private_mlir._lowerings | private_mlir._platform_specific_lowerings["cpu"]
        stock = rules[primitive].rule
    except (AttributeError, KeyError):
        return  # This JAX keeps its rules elsewhere.

    def lower(context: Any, *operands: Any, **settings: Any) -> Any:
        values = (*context.avals_in, *context.avals_out)
        if not _wants_stock.get() and all(map(_is_plain, values)):
            for find in finders:
                if rewrite := find(*values, **settings):
                    return mlir.lower_fun(rewrite, multiple_results=False)(context, *operands)
        return stock(context, *operands, **settings)

    mlir.register_lowering(primitive, lower, platform="cpu")


def _is_plain(value: Any) -> bool:
    """A float whose type says nothing of its shards, as it does in `shard_map`."""
    mesh = value.sharding.mesh
    return value.dtype.name in _DTYPES and not (mesh.explicit_axes or mesh.manual_axes)
