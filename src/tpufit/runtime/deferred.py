"""Keras variables that take no device memory until something reads or places them.

A deferred variable has a source instead of a value: its initializer, or a host array that the
builder assigned. Reading it works as ever, so builders need not know.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

_SOURCE = "_deferred_source"
_LARGE_SIZE = 1 << 18
_FILLS = {keras.initializers.Zeros: np.zeros, keras.initializers.Ones: np.ones}


@dataclasses.dataclass
class _Build:
    shapes_only: bool
    # Keras asks for a value twice in a row, so the last variable, source and value are kept.
    last_read: tuple[Any, Any, Any] = (None, None, None)


_build: contextvars.ContextVar[_Build | None] = contextvars.ContextVar("build", default=None)


@contextlib.contextmanager
def deferring(*, shapes_only: bool) -> Iterator[None]:
    """Defer the variables that the block creates, and keep the large ones off the devices.

    A custom initializer may draw on shared random state, so it runs in its turn unless
    `shapes_only` says that the values will not matter.
    """
    _install()
    token = _build.set(_Build(shapes_only))
    try:
        yield
    finally:
        _build.reset(token)


def source_of(variable: Any) -> Any:
    """The initializer or host array of a variable that has no value yet, otherwise None."""
    return None if "_value" in vars(variable) else vars(variable).get(_SOURCE)


def _forget_source(variable: Any) -> None:
    vars(variable).pop(_SOURCE, None)


def is_large(variable: Any) -> bool:
    return math.prod(variable.shape) >= _LARGE_SIZE


def is_repeatable(initializer: Any) -> bool:
    """Whether `initializer` is one of Keras's own, and gives the same values at any time."""
    is_stock = type(initializer).__module__.startswith("keras.src.initializers")
    return is_stock and isinstance(getattr(initializer, "seed", 0), int)


def whole_value(variable: Any) -> Any:
    """The value of a deferred variable, on the host or on one device."""
    source = source_of(variable)
    if not callable(source):
        return source
    if fill := _FILLS.get(type(source)):
        return fill(variable.shape, jnp.dtype(variable._dtype))
    return keras.ops.convert_to_tensor(source(variable.shape, dtype=variable._dtype))


def _defer(variable: Any, source: Any) -> None:
    vars(variable).pop("_value", None)
    vars(variable)[_SOURCE] = source


class _ValueOnDemand:
    """Answers for `Variable._value` only while the instance has no such attribute."""

    def __get__(self, variable: Any, owner: type) -> Any:
        if variable is None or _SOURCE not in vars(variable):
            raise AttributeError("_value")
        if in_symbolic_scope():
            return jnp.zeros(variable.shape, variable._dtype)
        build, source = _build.get(), source_of(variable)
        if build and build.last_read[0] is variable and build.last_read[1] is source:
            return build.last_read[2]
        with jax.ensure_compile_time_eval():
            value = jnp.asarray(whole_value(variable))
        if build is None or not is_large(variable):
            variable._value = value
            _forget_source(variable)
            return value
        if callable(source) and not is_repeatable(source):
            _defer(variable, np.asarray(value))
        build.last_read = (variable, source_of(variable), value)
        return value


def _install() -> None:
    variable_class: Any = keras.Variable
    if "_value" in vars(variable_class):
        return  # Done before, or Keras is in NNX mode and keeps its values elsewhere.
    initialize, assign = variable_class._initialize_with_initializer, variable_class._direct_assign

    def initialize_later(variable: Any, initializer: Any) -> None:
        build = _build.get()
        if build and (is_repeatable(initializer) or (build.shapes_only and is_large(variable))):
            _defer(variable, initializer)
        else:
            initialize(variable, initializer)

    def assign_on_host(variable: Any, value: Any) -> None:
        is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        if _build.get() and is_large(variable) and is_concrete and value.is_fully_addressable:
            _defer(variable, np.asarray(value))
        else:
            assign(variable, value)
            _forget_source(variable)

    variable_class._value = _ValueOnDemand()
    variable_class._initialize_with_initializer = initialize_later
    variable_class._direct_assign = assign_on_host
