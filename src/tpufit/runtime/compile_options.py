"""Compiler options whose names depend on the version of JAX."""

from typing import Any

import jax


def low_effort() -> dict[str, Any]:
    """Compile quickly, at the cost of the program's speed."""
    if "jax_exec_time_optimization_effort" in jax.config.values:
        return {"exec_time_optimization_effort": -1.0}
    return {"optimization_level": "O0"}
