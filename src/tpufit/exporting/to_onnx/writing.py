"""Write a function of weights and named inputs as an ONNX file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from tpufit.exporting.to_onnx.graph import (
    Graph,
    Unsupported,
    Value,
    element_type,
    tensor_info,
    working_dtype,
)
from tpufit.exporting.to_onnx.translation import constant_value, translate

# ONNX Runtime has read both since 1.14.
_OPSET = 18
_IR_VERSION = 8
# A protobuf message ends at 2 GiB. Past this much, weights go to a file of their own.
MOST_EMBEDDED_BYTES = 1536 << 20
_LEAST_EXTERNAL_BYTES = 1024
_ALIGNMENT = 1 << 16


def write_onnx(
    path: Path,
    weights_path: Path,
    function: Callable[..., Any],
    weights: Sequence[np.ndarray],
    inputs: Mapping[str, jax.ShapeDtypeStruct],
) -> None:
    """`function(weights, inputs)` returns a dict. `weights_path` is written only if needed."""
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(list(weights), dict(inputs))
    graph = Graph()
    arguments = [constant_value(graph, weight, weight.dtype) for weight in weights]
    # JAX flattens a dict in the order of its keys.
    for name, kind in sorted(inputs.items()):
        graph.learn_sizes(name, kind.shape)
        arguments.append(Value(graph.cast(name, working_dtype(kind.dtype)), kind.shape))
    results = translate(graph, traced, arguments)
    for (name, kind), result in zip(sorted(outputs.items()), results, strict=True):
        if result.imaginary is not None:
            raise Unsupported("complex numbers as an output")
        whole = graph.expanded(result, kind.shape)
        graph.nodes.append(helper.make_node("Cast", [whole], [name], to=element_type(kind.dtype)))

    def described(kinds: Mapping[str, Any]) -> list[onnx.ValueInfoProto]:
        return [tensor_info(name, kind.dtype, kind.shape) for name, kind in sorted(kinds.items())]

    nodes, used = _needed_nodes(graph.nodes, set(outputs))
    constants = {name: array for name, array in graph.constants.items() if name in used}
    model = helper.make_model(
        helper.make_graph(
            nodes, "model", described(inputs), described(outputs), _tensors(constants, weights_path)
        ),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="tpufit",
    )
    path.write_bytes(model.SerializeToString())


def _needed_nodes(nodes: Sequence[Any], wanted: set[str]) -> tuple[list[Any], set[str]]:
    """The nodes that `wanted` depends on, and every name that they read."""
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(_names_read(node))
    return kept[::-1], wanted


def _names_read(node: Any) -> list[str]:
    inner = [inner for attribute in node.attribute for inner in attribute.g.node]
    return [*node.input, *(name for each in inner for name in _names_read(each))]


def _tensors(constants: Mapping[str, np.ndarray], weights_path: Path) -> list[onnx.TensorProto]:
    if sum(array.nbytes for array in constants.values()) <= MOST_EMBEDDED_BYTES:
        return [numpy_helper.from_array(array, name) for name, array in constants.items()]
    tensors = []
    with weights_path.open("wb") as file:
        for name, array in constants.items():
            if array.nbytes < _LEAST_EXTERNAL_BYTES:
                tensors.append(numpy_helper.from_array(array, name))
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": weights_path.name, "offset": file.tell(), "length": array.nbytes}
            tensors.append(
                onnx.TensorProto(
                    name=name,
                    dims=array.shape,
                    data_type=element_type(array.dtype),
                    data_location=onnx.TensorProto.EXTERNAL,
                    external_data=[{"key": k, "value": str(v)} for k, v in place.items()],
                )
            )
            file.write(np.ascontiguousarray(array).data)
    return tensors
