"""A TPU serves one process. Work that the CPU can do goes on while another process holds it."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from tpufit.hardware.detection import tpu_chips


def stay_on_cpu() -> None:
    """For a command that ends with its process: it then takes no TPU from a trainer either."""
    if "jax" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"


@contextlib.contextmanager
def tpu_optional() -> Iterator[None]:
    """If JAX starts within the block and cannot open the TPU, it goes on with the CPU.

    Where it sees chips, JAX names its platforms "tpu,cpu", and then one that fails fails them all.
    """
    import jax

    platforms = jax.config.values["jax_platforms"]
    if "tpu" not in (platforms or "") or not tpu_chips():
        yield
        return

    def is_true(record: logging.LogRecord) -> bool:
        return "TPU may be present" not in record.getMessage()  # It blames the installation.

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(is_true)
    jax.config.update("jax_platforms", "")
    try:
        yield
    finally:
        logger.removeFilter(is_true)
        if jax.config.values["jax_platforms"] == "":  # A script may have made its own choice.
            jax.config.update("jax_platforms", platforms)


def exact_device() -> Any:
    """The CPU computes in true float32, and has room for a model that was sharded."""
    import jax

    try:
        with tpu_optional():
            return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return jax.local_devices()[0]
