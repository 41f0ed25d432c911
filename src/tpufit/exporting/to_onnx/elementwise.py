"""Primitives that treat each element alone. They work on unexpanded values."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from tpufit.exporting.to_onnx.graph import Graph, Value, working_dtype
from tpufit.exporting.to_onnx.translation import HANDLERS, Equation, decomposition, result_dtype

_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log min mul neg sign "
    "sin sinh sqrt sub tan tanh"
)
_OPERATORS = {name: name.capitalize() for name in _SAME_NAME.split()} | {
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "pow": "Pow",
}
_FEATURE_MAP_RANK = 4
_IDENTITIES = (
    "copy device_put name optimization_barrier reduce_precision reshard sharding_constraint stage "
    "stop_gradient"
)


def _elementwise(primitive: str, *, takes_bool: bool = False) -> Callable[[Any], Any]:
    def register(emit: Any) -> Any:
        def handle(graph: Graph, equation: Equation, arguments: list[Value]) -> list[Value]:
            dtype = equation.outvars[0].aval.dtype
            is_cast = not takes_bool and equation.invars[0].aval.dtype == bool
            if is_cast:
                arguments = [Value(graph.cast(v.name, "int32"), v.shape) for v in arguments]
            name = emit(graph, equation, *arguments)
            if is_cast:
                name = graph.cast(name, working_dtype(dtype))
            elif dtype != working_dtype(dtype):
                # Round or wrap as the narrow type does.
                name = graph.cast(graph.cast(name, dtype), working_dtype(dtype))
            return [Value(name, _broadcast([value.shape for value in arguments]))]

        HANDLERS[primitive] = handle
        return emit

    return register


def _broadcast(shapes: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]


def _plain(operator: str, graph: Graph, equation: Equation, *values: Value) -> str:
    return graph.op(operator, *(value.name for value in values))


def _logical(operator: str, graph: Graph, equation: Equation, *values: Value) -> str:
    prefix = "" if result_dtype(equation).kind == "b" else "Bitwise"
    return _plain(prefix + operator, graph, equation, *values)


for _primitive, _operator in _OPERATORS.items():
    _elementwise(_primitive)(functools.partial(_plain, _operator))
for _operator in ("And", "Or", "Xor", "Not"):
    _elementwise(_operator.lower(), takes_bool=True)(functools.partial(_logical, _operator))
HANDLERS.update(dict.fromkeys(_IDENTITIES.split(), lambda graph, equation, values: values))


@_elementwise("max")
def _max(graph: Graph, equation: Equation, left: Value, right: Value) -> str:
    # ONNX Runtime fuses Relu into the convolution before it, and Max not.
    if right.scalar == 0 and result_dtype(equation).kind == "f":
        return graph.op("Relu", left.name)
    return graph.op("Max", left.name, right.name)


@_elementwise("logistic")
def _logistic(graph: Graph, equation: Equation, x: Value) -> str:
    """ONNX Runtime's Sigmoid moves in steps of 6e-8, which ties the scores of a rare class.

    Feature maps keep it, since it is faster and their small values do not matter.
    """
    if len(x.shape) >= _FEATURE_MAP_RANK:
        return graph.op("Sigmoid", x.name)
    odds_against = graph.op("Exp", graph.op("Neg", x.name))
    return graph.op("Reciprocal", graph.op("Add", odds_against, graph.constant(1, "float32")))


@_elementwise("rsqrt")
def _rsqrt(graph: Graph, equation: Equation, x: Value) -> str:
    return graph.op("Reciprocal", graph.op("Sqrt", x.name))


@_elementwise("integer_pow")
def _integer_pow(graph: Graph, equation: Equation, x: Value) -> str:
    return graph.op("Pow", x.name, graph.constant(equation.params["y"], result_dtype(equation)))


@_elementwise("rem")
def _rem(graph: Graph, equation: Equation, x: Value, y: Value) -> str:
    return graph.op("Mod", x.name, y.name, fmod=1)


@_elementwise("round")
def _round(graph: Graph, equation: Equation, x: Value) -> str:
    if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.op("Round", x.name)
    away = graph.op("Add", graph.op("Abs", x.name), graph.constant(0.5, "float32"))
    return graph.op("Mul", graph.op("Sign", x.name), graph.op("Floor", away))


@_elementwise("select_n", takes_bool=True)
def _select(graph: Graph, equation: Equation, which: Value, *cases: Value) -> str:
    is_bool = result_dtype(equation).kind == "b"
    chosen, *others = (graph.cast(case.name, "int32") if is_bool else case.name for case in cases)
    for position, other in enumerate(others, 1):
        condition = which.name
        if equation.invars[0].aval.dtype != bool:
            condition = graph.op("Equal", which.name, graph.constant(position, "int32"))
        chosen = graph.op("Where", condition, other, chosen)
    return graph.cast(chosen, bool) if is_bool else chosen


def _convert(graph: Graph, equation: Equation, arguments: list[Value]) -> list[Value]:
    (x,), before, after = arguments, equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    if before == after or working_dtype(before) == after:
        return [x]
    name = graph.cast(x.name, after)
    if after != working_dtype(after):
        name = graph.cast(name, working_dtype(after))
    return [Value(name, x.shape)]


HANDLERS["convert_element_type"] = _convert


def _atan2(y: Any, x: Any) -> Any:
    half_turn = jnp.where(x < 0, jnp.where(y < 0, -math.pi, math.pi), 0)
    return jnp.where(x == 0, jnp.sign(y) * math.pi / 2, lax.atan(y / x) + half_turn)


def _log1p(x: Any) -> Any:
    # Near zero, 1 + x has lost the digits that matter.
    return jnp.where(abs(x) < 1e-2, x * (1 - x * (1 / 2 - x / 3)), lax.log(1 + x))


def _expm1(x: Any) -> Any:
    return jnp.where(abs(x) < 1e-2, x * (1 + x * (1 / 2 + x / 6)), lax.exp(x) - 1)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cbrt": lambda x: lax.sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erfc": lambda x: 1 - lax.erf(x),
    "exp2": lambda x: lax.exp(x * math.log(2)),
    "expm1": _expm1,
    "is_finite": lambda x: abs(x) < math.inf,
    "log1p": _log1p,
    "ne": lambda x, y: ~lax.eq(x, y),
    "square": lambda x: x * x,
    # Sorting compares with these. They differ from the usual ones only for NaN.
    "eq_to": lax.eq,
    "le_to": lax.le,
    "lt_to": lax.lt,
}
for _primitive, _formula in _FORMULAS.items():
    decomposition(_primitive)(lambda *arrays, formula=_formula, **_: formula(*arrays))
