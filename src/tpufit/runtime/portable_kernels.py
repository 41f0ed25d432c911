"""Keep Keras from choosing its kernels by the machine that happens to trace the model.

On a TPU host Keras swaps attention for a Splash kernel that cannot be sharded and that applies a
causal mask when given none. Its own `disable_flash_attention` reaches only layers built later.
"""

import contextlib
import contextvars
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import jax
from keras.src import backend

from tpufit.runtime.keras_internals import keras_is_before

# Keras 3.16 moved its operations into a package of their own.
_OPERATIONS = getattr(backend, "ops", backend)
_is_for_elsewhere = contextvars.ContextVar("is_for_elsewhere", default=False)


def install() -> None:
    """From now on, attention in this process is plain XLA everywhere but on a GPU."""
    if hasattr(_OPERATIONS.nn.dot_product_attention, "is_portable"):
        return
    _OPERATIONS.nn.dot_product_attention = _plain(_OPERATIONS.nn.dot_product_attention)
    _deny(sys.modules[_OPERATIONS.numpy.argmax.__module__], "_uses_cpu")
    _deny(sys.modules["keras.src.backend.jax.rnn"], "_is_gpu_available")
    if keras_is_before(3, 14):  # There argmax borrows the question from Keras's test helpers.
        _deny(importlib.import_module("keras.src.testing.test_case"), "uses_cpu")


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    """Trace for another machine, leaving out cuDNN and the workarounds for CPUs."""
    install()
    token = _is_for_elsewhere.set(True)
    try:
        yield
    finally:
        _is_for_elsewhere.reset(token)


def _plain(attention: Any) -> Any:
    signature = inspect.signature(attention)

    @functools.wraps(attention)
    def plain_attention(*arguments: Any, **keywords: Any) -> Any:
        named = signature.bind(*arguments, **keywords).arguments
        if named.get("attn_logits_soft_cap") is not None:
            # The plain path would ignore it. Keras refuses it on every other platform too.
            raise ValueError(
                "attn_logits_soft_cap needs Keras's Splash kernel, which tpufit turns off. "
                "Compute the logits with keras.ops.einsum and cap them with keras.ops.tanh."
            )
        if _is_for_elsewhere.get() or jax.devices()[0].platform != "gpu":
            named["flash_attention"] = False
        return attention(**named)

    vars(plain_attention)["is_portable"] = True
    return plain_attention


def _deny(module: Any, name: str) -> None:
    """Make a question about the live platform, if this Keras asks it, false when portable."""
    if question := getattr(module, name, None):
        setattr(module, name, lambda *given: not _is_for_elsewhere.get() and question(*given))
