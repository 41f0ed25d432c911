"""Build and trace a model as a TPU host would, and leave this process as it was."""

import contextlib
import random
from collections.abc import Iterator
from importlib import metadata

import jax
import keras
import numpy as np

from tpufit.hardware.detection import tpu_chips
from tpufit.hardware.libtpu import Pair
from tpufit.runtime.keras_internals import keeping_name_counts
from tpufit.runtime.portable_kernels import portable_kernels


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    keep_bad_libtpu_out()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    was_filtering = keras.config.is_traceback_filtering_enabled()
    # The frames that Keras would drop tell which layer failed.
    keras.config.disable_traceback_filtering()
    try:
        with keeping_name_counts(), portable_kernels():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if was_filtering:
            keras.config.enable_traceback_filtering()


def keep_bad_libtpu_out() -> None:
    """JAX loads libtpu just to look for chips, and a mismatched one can crash the process."""
    if jax.config.values["jax_platforms"] or tpu_chips() or not Pair.installed().is_mismatched:
        return
    if not metadata.entry_points(group="jax_plugins"):  # Those bring GPUs, which must stay.
        jax.config.update("jax_platforms", "cpu")
