"""Keras variables that take no device memory until something reads or places them.

A deferred variable has a source instead of a value: its initializer, a host array that the builder
assigned, or shards with padding. Reading it works as ever, so builders need not know.

This patches private parts of `keras.Variable`. On a Keras where they have changed, nothing is
patched: variables start whole on one device, with the same values.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from tpufit.console import say
from tpufit.inference.held_tpu import exact_device
from tpufit.models.interface import padded_shape, put, to_host, with_padding, without_padding
from tpufit.models.keras.drawing import drawn

try:
    from keras.src.backend.common.symbolic_scope import in_symbolic_scope
except ImportError:
    in_symbolic_scope = None

_SOURCE = "_deferred_source"
_LARGE_SIZE = 1 << 18
_FILLS = {keras.initializers.Zeros: np.zeros, keras.initializers.Ones: np.ones}
# Each device can compute its own part of what these make.
_ELEMENTWISE = (
    keras.initializers.Zeros,
    keras.initializers.Ones,
    keras.initializers.RandomNormal,
    keras.initializers.RandomUniform,
    keras.initializers.TruncatedNormal,
    keras.initializers.VarianceScaling,
)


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
    token = _build.set(_Build(shapes_only) if _install() else None)
    try:
        yield
    finally:
        _build.reset(token)


def hold(variable: Any, array: np.ndarray) -> None:
    """Give a new variable its value, which stays on the host until it is placed."""
    _defer(variable, array) if _install() else variable.assign(array)


def assign(variable: Any, array: Any) -> None:
    """Set a variable. Shards with padding stay as they are, and reading it gives a host's copy."""
    if np.shape(array) == tuple(variable.shape):
        variable.assign(array)
    elif _install():
        _defer(variable, array)
    else:
        variable.assign(_unpadded(array, variable))


def source_of(variable: Any) -> Any:
    """What stands for the value of a variable that has none of its own, otherwise None."""
    source = vars(variable).get(_SOURCE)
    return None if "_value" in vars(variable) and not isinstance(source, jax.Array) else source


def read(variable: Any, sharding: Any, known: Any, *, may_alias: bool) -> jax.Array:
    """The variable's array in `sharding`, which it then holds. It is `known` if that is current."""
    source = source_of(variable)
    if known is not None and known is (variable.value if source is None else source):
        array = known
    elif source is None:
        array = put(variable.value, sharding, may_alias=may_alias)
    elif isinstance(source, jax.Array) and source.shape == padded_shape(variable.shape, sharding):
        array = put(source, sharding, may_alias=may_alias)
    else:
        array = initial_value(variable, sharding)
    if array is not known or source is not None:
        assign(variable, array)
    return array


def initial_value(variable: Any, sharding: Any) -> jax.Array:
    """The value of a deferred variable, with the same numbers under any sharding.

    Only one that is small or custom is ever whole.
    """
    source = source_of(variable)
    is_elementwise = isinstance(source, _ELEMENTWISE) and _is_repeatable(source)
    if is_elementwise and is_large(variable) and (type(source) in _FILLS or _seeds_as_expected()):
        return _generated(source, tuple(variable.shape), variable.dtype, sharding)
    return put(whole_value(variable), sharding)


def _forget_source(variable: Any) -> None:
    vars(variable).pop(_SOURCE, None)


def is_large(variable: Any) -> bool:
    return math.prod(variable.shape) >= _LARGE_SIZE


def _is_repeatable(initializer: Any) -> bool:
    """Whether `initializer` is one of Keras's own, and gives the same values at any time."""
    is_stock = type(initializer).__module__.startswith("keras.src.initializers")
    return is_stock and isinstance(getattr(initializer, "seed", 0), int)


def whole_value(variable: Any) -> Any:
    """The value of a deferred variable, on the host or on one device."""
    source = source_of(variable)
    if isinstance(source, np.ndarray):
        return source.astype(jnp.dtype(variable._dtype), copy=False)
    if not callable(source):
        return _unpadded(source, variable) if isinstance(source, jax.Array) else source
    if fill := _FILLS.get(type(source)):
        return fill(variable.shape, jnp.dtype(variable._dtype))
    if _is_repeatable(source):
        return drawn(source, tuple(variable.shape), variable._dtype)
    return keras.ops.convert_to_tensor(source(variable.shape, dtype=variable._dtype))


def _unpadded(shards: jax.Array, variable: Any) -> jax.Array:
    """On the host, since the devices could hold it only as a whole copy each."""
    whole = without_padding(to_host(shards), variable.shape)
    with jax.default_device(exact_device()):
        return jnp.asarray(whole)


def _generated(initializer: Any, shape: tuple[int, ...], dtype: str, sharding: Any) -> jax.Array:
    settings = tuple(
        (name, tuple(value) if isinstance(value, list) else value)
        for name, value in vars(initializer).items()
        if "seed" not in name
    )
    kind: Any = type(initializer)
    generate = _generator(kind, settings, shape, dtype, sharding)
    return generate(np.array([getattr(initializer, "seed", 0) % 2**32, 0], np.uint32))


@functools.lru_cache(maxsize=64)
def _generator(kind: Any, settings: Any, shape: tuple[int, ...], dtype: str, sharding: Any) -> Any:
    """The seed is an argument, so that variables which are alike share one compile."""

    def generate(seed: jax.Array) -> jax.Array:
        initializer = object.__new__(kind)
        vars(initializer).update(settings, seed=seed)
        return with_padding(initializer(shape, dtype=dtype), sharding)

    return jax.jit(generate, out_shardings=sharding)


@functools.cache
def _seeds_as_expected() -> bool:
    """Whether an initializer still takes its seed as `_generator` hands it over."""
    initializer = keras.initializers.GlorotUniform(seed=7)
    try:
        ours = _generated(initializer, (2, 2), "float32", None)
    except (AttributeError, TypeError, ValueError):
        return False
    return bool(np.allclose(ours, drawn(initializer, (2, 2), "float32"), atol=1e-6))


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
        if isinstance(source, jax.Array):  # The shards stay current until something is assigned.
            variable._value = value
            return value
        if build is None or not is_large(variable):
            variable._value = value
            _forget_source(variable)
            return value
        if callable(source) and not _is_repeatable(source):
            _defer(variable, np.asarray(value))
        build.last_read = (variable, source_of(variable), value)
        return value


def _is_as_known() -> bool:
    """Whether all that the two patched methods do is to keep a value, unchanged, in `_value`."""
    if in_symbolic_scope is None or hasattr(keras.Variable, "_value"):
        return False  # In NNX mode, Keras keeps its values elsewhere.
    first, second = np.array([[0.25, -3.0], [7.0, 0.5]], "float32")
    skipped: list[str] = []

    class Skipping(keras.Variable):
        def _initialize_with_initializer(self, initializer: Any) -> None:
            skipped.append("initialize")
            self._value = jnp.asarray(first)

        def _direct_assign(self, value: Any) -> None:
            skipped.append("assign")
            self._value = value

    def history(kind: Any) -> Iterator[Any]:
        variable = kind(lambda shape, dtype=None: first, (2,), "float32", name="probe")
        yield sorted(vars(variable)), np.asarray(variable.value).tolist()
        variable.assign(second)
        yield sorted(vars(variable)), np.asarray(variable.value).tolist()

    try:
        is_same = [*history(keras.Variable)] == [*history(Skipping)]
    except (AttributeError, TypeError, ValueError):
        return False
    return is_same and skipped == ["initialize", "assign"]


@functools.cache
def _install() -> bool:
    variable_class: Any = keras.Variable
    if not _is_as_known():
        say(
            f"Keras {keras.version()} stores its variables in a way that tpufit does not know, so "
            "each starts whole on one device. The model is the same, but it must fit there."
        )
        return False
    initialize, directly = (
        variable_class._initialize_with_initializer,
        variable_class._direct_assign,
    )

    def initialize_later(variable: Any, initializer: Any) -> None:
        build = _build.get()
        if build and (_is_repeatable(initializer) or (build.shapes_only and is_large(variable))):
            _defer(variable, initializer)
        else:
            initialize(variable, initializer)

    def assign_on_host(variable: Any, value: Any) -> None:
        is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        if _build.get() and is_large(variable) and is_concrete and value.is_fully_addressable:
            _defer(variable, np.asarray(value))
        else:
            directly(variable, value)
            _forget_source(variable)

    variable_class._value = _ValueOnDemand()
    variable_class._initialize_with_initializer = initialize_later
    variable_class._direct_assign = assign_on_host
    return True
