"""Primitives that move elements about, at positions known from shapes alone."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import lax

from tpufit.exporting.to_onnx.graph import Graph, Value
from tpufit.exporting.to_onnx.translation import (
    HANDLERS,
    Equation,
    decomposition,
    result_dtype,
    result_shape,
    rule,
    shape_of,
)


def _broadcast_in_dim(graph: Graph, equation: Equation, arguments: list[Value]) -> list[Value]:
    """Only line the axes up; `Graph.expanded` repeats the elements if something needs them."""
    x = arguments[0]
    if not x.shape:
        return [x]
    targets = equation.params["broadcast_dimensions"][-len(x.shape) :]
    sizes = dict(zip(targets, x.shape, strict=True))
    axes = range(len(result_shape(equation)))
    name = graph.transpose(x.name, sorted(range(len(targets)), key=targets.__getitem__))
    name = graph.unsqueeze(name, [axis for axis in axes if axis not in sizes])
    return [Value(name, tuple(sizes.get(axis, 1) for axis in axes))]


def _iota(graph: Graph, equation: Equation, arguments: list[Value]) -> list[Value]:
    shape, axis = result_shape(equation), equation.params["dimension"]
    numbers = graph.op("Range", graph.size(0), graph.size(shape[axis]), graph.size(1))
    others = [other for other in range(len(shape)) if other != axis]
    name = graph.unsqueeze(graph.cast(numbers, result_dtype(equation)), others)
    return [Value(name, tuple(size if a == axis else 1 for a, size in enumerate(shape)))]


HANDLERS.update(broadcast_in_dim=_broadcast_in_dim, iota=_iota)


@rule("dim_as_value")
def _dim_as_value(graph: Graph, equation: Equation) -> str:
    return graph.cast(graph.size(equation.params["dim"]), result_dtype(equation))


@rule("reshape", takes_bool=True)
def _reshape(graph: Graph, equation: Equation, x: str) -> str:
    shape = shape_of(equation)
    order = equation.params["dimensions"] or range(len(shape))
    permuted = tuple(shape[axis] for axis in order)
    return graph.reshape(graph.transpose(x, order), permuted, result_shape(equation))


@rule("squeeze", takes_bool=True)
def _squeeze(graph: Graph, equation: Equation, x: str) -> str:
    axes = equation.params["dimensions"]
    return graph.op("Squeeze", x, graph.sizes(axes)) if axes else x


@rule("transpose", takes_bool=True)
def _transpose(graph: Graph, equation: Equation, x: str) -> str:
    return graph.transpose(x, equation.params["permutation"])


@rule("concatenate", takes_bool=True)
def _concatenate(graph: Graph, equation: Equation, *parts: str) -> str:
    return graph.op("Concat", *parts, axis=int(equation.params["dimension"]))


@rule("rev", takes_bool=True)
def _rev(graph: Graph, equation: Equation, x: str) -> str:
    return graph.flip(x, equation.params["dimensions"])


@rule("tile", takes_bool=True)
def _tile(graph: Graph, equation: Equation, x: str) -> str:
    return graph.op("Tile", x, graph.sizes(equation.params["reps"]))


@rule("slice", takes_bool=True)
def _slice(graph: Graph, equation: Equation, x: str) -> str:
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    strides = equation.params["strides"] or [1] * len(starts)
    cuts = [
        (start, limit, axis, stride)
        for axis, (start, limit, stride) in enumerate(zip(starts, limits, strides, strict=True))
        if (start, limit, stride) != (0, shape_of(equation)[axis], 1)
    ]
    return graph.op("Slice", x, *map(graph.sizes, zip(*cuts, strict=True))) if cuts else x


@rule("pad")
def _pad(graph: Graph, equation: Equation, x: str, filling: str) -> str:
    shape, edges = list(shape_of(equation)), []
    for axis, (low, high, between) in enumerate(equation.params["padding_config"]):
        if between != 0:
            # Give each element a tail of its own, then cut off the last one.
            tails = [(0, between if a == axis + 1 else 0) for a in range(len(shape) + 1)]
            x = graph.pad(graph.unsqueeze(x, [axis + 1]), tails, filling)
            shape[axis] *= between + 1
            x = graph.reshape(x, (), shape)
        edges.append((low, high - between))
    return graph.pad(x, edges, filling)


@decomposition("split")
def _split(x: Any, *, sizes: Any, axis: int) -> list[Any]:
    ends = [0, *itertools.accumulate(sizes)]
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in itertools.pairwise(ends)]


@decomposition("stack")
def _stack(*parts: Any, axis: int) -> Any:
    return lax.concatenate([jnp.expand_dims(part, axis) for part in parts], axis)


@decomposition("unstack")
def _unstack(x: Any, *, axis: int) -> list[Any]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


@decomposition("empty", "empty2")
def _empty(*, dtype: Any, shape: Any = (), **_: Any) -> Any:
    return jnp.zeros(shape, dtype)
