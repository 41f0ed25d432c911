"""Look inside traced functions, and hand them to a compiler in another process."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir


def equations(jaxpr: Any, scope: str = "") -> Iterator[tuple[Any, str]]:
    """Every equation at any depth, with the path of names under which it was traced."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        path = f"{scope}/{equation.source_info.name_stack}"
        yield equation, path
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple | list) else [parameter]:
                if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                    yield from equations(inner, path)


def calls_host(equation: Any) -> bool:
    return equation.primitive.name.endswith(("callback", "debug_print"))


def bytes_of(value: Any) -> int:
    """The size of a jaxpr's value; 0 for a token."""
    aval = value.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def read_by(equation: Any) -> list[Any]:
    return [value for value in equation.invars if not isinstance(value, core.Literal)]


def run_part(jaxpr: Any, part: slice, inputs: list[Any], outputs: list[Any], values: Any) -> Any:
    """Evaluate some equations of `jaxpr`, given the `values` of `inputs`, for `outputs`."""
    cut = jaxpr.replace(constvars=inputs, invars=[], outvars=outputs, eqns=jaxpr.eqns[part])
    return core.jaxpr_as_fun(core.ClosedJaxpr(cut, values))()


def export_for_tpu(function: Callable[..., Any], arguments: Sequence[Any]) -> jax.export.Exported:
    """Lower `function` for TPUs. A host callback cannot leave this process, so zeros stand in."""
    jitted = jax.jit(function)
    callbacks = {e.primitive for e, _ in equations(jitted.trace(*arguments).jaxpr) if calls_host(e)}
    options: dict[str, Any] = {"platforms": ["tpu"]}
    if callbacks:
        options["_override_lowering_rules"] = tuple((c, _lower_to_zeros) for c in callbacks)
    export = functools.partial(jax.export.export, jitted, **options)
    try:
        exported = export()(*arguments)
    except ValueError as error:
        # Stability across versions is beside the point: the same jaxlib compiles it at once.
        targets = set(re.findall(r"custom_call @(\w+)", str(error)))
        if not targets:
            raise
        checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
        exported = export(disabled_checks=checks)(*arguments)
    return dataclasses.replace(exported, unordered_effects=())


def _lower_to_zeros(context: Any, *operands: Any, **parameters: Any) -> Any:
    def zeros(*given: Any) -> Any:
        results = [jnp.zeros(aval.shape, aval.dtype) for aval in context.avals_out]
        # The barrier keeps the compiler from folding away what comes after.
        return jax.lax.optimization_barrier((results, given))[0] if results else []

    return mlir.lower_fun(zeros, multiple_results=True)(context, *operands)
