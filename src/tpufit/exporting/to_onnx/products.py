"""Matrix products and convolutions."""

import math
from typing import Any

import numpy as np
from jax import lax

from tpufit.exporting.to_onnx.graph import Graph, Unsupported, Value, is_static, working_dtype
from tpufit.exporting.to_onnx.translation import (
    HANDLERS,
    Equation,
    decompose,
    result_dtype,
    result_shape,
    rule,
    shape_of,
)


@rule("dot_general")
def _dot(graph: Graph, equation: Equation, left: str, right: str) -> str:
    summed, paired = equation.params["dimension_numbers"]
    dtype = "float32" if result_dtype(equation).kind == "f" else "int64"

    def sizes(side: int, axes: Any) -> list[Any]:
        return [shape_of(equation, side)[axis] for axis in axes]

    def arranged(side: int, name: str, order: list[int], shape: list[Any]) -> str:
        if working_dtype(equation.invars[side].aval.dtype) != dtype:
            name = graph.cast(name, dtype)
        return graph.reshape(graph.transpose(name, order), tuple(sizes(side, order)), shape)

    left_free, right_free = (
        [a for a in range(len(shape_of(equation, side))) if a not in (*summed[side], *paired[side])]
        for side in (0, 1)
    )
    batch, depth = sizes(0, paired[0]), math.prod(sizes(0, summed[0]))
    # Against a plain matrix, MatMul takes any number of row axes as they are.
    rows = sizes(0, left_free) if left_free and not batch else [math.prod(sizes(0, left_free))]
    columns = math.prod(sizes(1, right_free))
    product = graph.op(
        "MatMul",
        arranged(0, left, [*paired[0], *left_free, *summed[0]], [*batch, *rows, depth]),
        arranged(1, right, [*paired[1], *summed[1], *right_free], [*batch, depth, columns]),
    )
    if dtype != "float32":
        product = graph.cast(product, result_dtype(equation))
    return graph.reshape(product, (*batch, *rows, columns), result_shape(equation))


@rule("conv_general_dilated")
def _convolve(graph: Graph, equation: Equation, x: str, kernel: str) -> str:
    parameters = equation.params
    if parameters["batch_group_count"] != 1 or result_dtype(equation).kind != "f":
        raise Unsupported("a convolution of whole numbers or with batch groups")
    if not is_static(parameters["feature_group_count"]):
        raise Unsupported("a convolution with a kernel for each example")
    x_axes, kernel_axes, result_axes = parameters["dimension_numbers"]
    padding, spacing = parameters["padding"], [int(n) for n in parameters["lhs_dilation"]]
    dilations = [int(step) for step in parameters["rhs_dilation"]]
    x, zero = graph.transpose(x, x_axes), graph.constant(0, "float32")
    if set(spacing) != {1}:
        kernel = graph.transpose(kernel, [kernel_axes[1], kernel_axes[0], *kernel_axes[2:]])
        kernel = graph.flip(kernel, range(2, len(kernel_axes)))
        full = graph.op("ConvTranspose", x, kernel, strides=spacing, dilations=dilations)
        edges = [(0, 0), (0, 0)]
        for axis, step, (low, high) in zip(kernel_axes[2:], dilations, padding, strict=True):
            reach = (shape_of(equation, 1)[axis] - 1) * step
            edges.append((low - reach, high - reach))
        result = graph.pad(full, edges, zero)
    else:
        pads = [pair[side] for side in (0, 1) for pair in padding]
        if not all(is_static(edge) and edge >= 0 for edge in pads):
            x, pads = graph.pad(x, [(0, 0), (0, 0), *padding], zero), [0] * len(pads)
        result = graph.op(
            "Conv",
            x,
            graph.transpose(kernel, kernel_axes),
            strides=[int(step) for step in parameters["window_strides"]],
            pads=[int(edge) for edge in pads],
            dilations=dilations,
            group=int(parameters["feature_group_count"]),
        )
    return graph.transpose(result, np.argsort(result_axes).tolist())


def _spread_then_convolve(x: Any, kernel: Any, **parameters: Any) -> Any:
    numbers = parameters["dimension_numbers"]
    gaps = dict(zip(numbers.lhs_spec[2:], parameters["lhs_dilation"], strict=True))
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, gaps.get(a, 1) - 1) for a in range(x.ndim)])
    return lax.conv_general_dilated(
        x,
        kernel,
        parameters["window_strides"],
        parameters["padding"],
        rhs_dilation=parameters["rhs_dilation"],
        dimension_numbers=numbers,
        feature_group_count=parameters["feature_group_count"],
    )


def _any_convolution(graph: Graph, equation: Equation, arguments: list[Value]) -> list[Value]:
    """ConvTranspose stands for a spread-out input only where there are no strides or groups."""
    parameters = equation.params
    is_plain = {*parameters["window_strides"], parameters["feature_group_count"]} == {1}
    if is_plain or set(parameters["lhs_dilation"]) == {1}:
        return _native_convolution(graph, equation, arguments)
    return decompose(_spread_then_convolve, graph, equation, arguments)


_native_convolution = HANDLERS["conv_general_dilated"]
HANDLERS["conv_general_dilated"] = _any_convolution
