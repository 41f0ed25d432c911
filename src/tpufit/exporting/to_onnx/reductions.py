"""Reductions along axes and over windows, running totals, and sorting."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tpufit.exporting.to_onnx.graph import Graph, Unsupported, is_static
from tpufit.exporting.to_onnx.translation import (
    Equation,
    decomposition,
    result_dtype,
    result_shape,
    rule,
    shape_of,
)

_REDUCTIONS = {
    "reduce_and": "ReduceMin",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_prod": "ReduceProd",
    "reduce_sum": "ReduceSum",
}
_RUNNING = {"cumlogsumexp": jnp.logaddexp, "cummax": lax.max, "cummin": lax.min, "cumprod": lax.mul}
_MOST_POOLED_AXES = 3


@rule(*_REDUCTIONS)
def _reduce(graph: Graph, equation: Equation, x: str) -> str:
    name, axes = equation.primitive.name, equation.params["axes"]
    if name in ("reduce_and", "reduce_or") and result_dtype(equation).kind != "b":
        raise Unsupported(f"the operation {name} on whole numbers")
    return graph.op(_REDUCTIONS[name], x, graph.sizes(axes), keepdims=0) if axes else x


@rule("argmax", "argmin")
def _position_of_extreme(graph: Graph, equation: Equation, x: str) -> str:
    operator = "ArgMax" if equation.primitive.name == "argmax" else "ArgMin"
    position = graph.op(operator, x, axis=int(equation.params["axes"][0]), keepdims=0)
    return graph.cast(position, result_dtype(equation))


@rule("cumsum")
def _cumsum(graph: Graph, equation: Equation, x: str) -> str:
    axis, reverse = equation.params["axis"], equation.params["reverse"]
    return graph.op("CumSum", x, graph.size(axis), reverse=int(reverse))


def _running(combine: Any, x: Any, *, axis: int, reverse: bool) -> Any:
    if not is_static(x.shape[axis]):
        raise Unsupported("a running product or extreme along an axis of varying size")
    return lax.associative_scan(combine, x, reverse, axis)


for _primitive, _combine in _RUNNING.items():
    decomposition(_primitive)(functools.partial(_running, _combine))


@rule("top_k")
def _top_k(graph: Graph, equation: Equation, x: str) -> list[str]:
    count, axis = graph.sizes([equation.params["k"]]), equation.params.get("axis", -1)
    values, positions = graph.op_with_outputs(2, "TopK", x, count, axis=axis)
    return [values, graph.cast(positions, "int32")]


@rule("sort")
def _sort(graph: Graph, equation: Equation, *arrays: str) -> list[str]:
    """Sort by the last key first: TopK is stable, so each pass keeps the order of its ties."""
    axis = equation.params["dimension"]
    count, results = graph.sizes([shape_of(equation)[axis]]), list(arrays)
    for key in reversed(range(equation.params["num_keys"])):
        _, order = graph.op_with_outputs(2, "TopK", results[key], count, axis=axis, largest=0)
        results = [graph.op("GatherElements", array, order, axis=axis) for array in results]
    return results


@rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _pool(graph: Graph, equation: Equation, x: str) -> str:
    kind, parameters = equation.primitive.name.rpartition("_")[2], equation.params
    window, strides = parameters["window_dimensions"], parameters["window_strides"]
    padding, dilation = parameters["padding"], parameters["window_dilation"]
    axes = range(len(window))
    pooled = [a for a in axes if (window[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    if not pooled:
        return x
    dilated = {*parameters["base_dilation"], *(dilation if kind == "sum" else ())} != {1}
    if dilated or len(pooled) > _MOST_POOLED_AXES or not all(map(is_static, window)):
        raise Unsupported(f"pooling over windows of {window} with the dilation {dilation}")

    if result_dtype(equation).kind != "f":
        x = graph.cast(x, "float32")
    x = graph.op("Neg", x) if kind == "min" else x
    edges = [(padding[axis][side], window[axis]) for side in (0, 1) for axis in pooled]
    pads = [edge for edge, _ in edges]
    if not all(is_static(edge) and 0 <= edge < size for edge, size in edges):
        filling = graph.constant(0 if kind == "sum" else -math.inf, "float32")
        x, pads = graph.pad(x, padding, filling), [0] * len(pads)

    # ONNX pools arrays of (batch, channels, pooled axes).
    others = [axis for axis in axes if axis not in pooled]
    x = graph.transpose(x, others + pooled)
    if len(others) != 2:
        sizes = [shape_of(equation)[axis] for axis in others]
        rest = graph.op("Shape", x, start=len(others))
        target = graph.op("Concat", graph.sizes([math.prod(sizes), 1]), rest, axis=0)
        x = graph.op("Reshape", x, target)
    attributes = {
        "kernel_shape": [int(window[axis]) for axis in pooled],
        "strides": [int(strides[axis]) for axis in pooled],
        "pads": [int(edge) for edge in pads],
    }
    if kind == "sum":
        means = graph.op("AveragePool", x, count_include_pad=1, **attributes)
        x = graph.op("Mul", means, graph.constant(math.prod(window), "float32"))
    else:
        x = graph.op("MaxPool", x, dilations=[int(dilation[a]) for a in pooled], **attributes)
    if len(others) != 2:
        x = graph.reshape(x, (), [result_shape(equation)[axis] for axis in others + pooled])
    x = graph.transpose(x, np.argsort(others + pooled).tolist())

    x = graph.op("Neg", x) if kind == "min" else x
    if result_dtype(equation).kind != "f":
        x = graph.cast(graph.op("Round", x), result_dtype(equation))
    return x
