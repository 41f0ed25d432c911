"""Loops and branches, which ONNX keeps as graphs within a node."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import onnx
from onnx import helper

from tpufit.exporting.to_onnx.graph import (
    Graph,
    Unsupported,
    Value,
    tensor_info,
    working_dtype,
)
from tpufit.exporting.to_onnx.translation import Equation, rule, translate
from tpufit.runtime.jaxprs import scan_operand_counts

_STEP = jax.ShapeDtypeStruct((), "int64")
_GO_ON = jax.ShapeDtypeStruct((), "bool")


@rule("scan", takes_bool=True)
def _scan(graph: Graph, equation: Equation, *tensors: str) -> list[str]:
    parameters = equation.params
    body, (fixed, carried) = parameters["jaxpr"], scan_operand_counts(equation)
    backwards = [0] if parameters["reverse"] else []
    sequences = [graph.flip(tensor, backwards) for tensor in tensors[fixed + carried :]]

    def step(number: str, go_on: str, *carry: str) -> list[str]:
        items = [graph.op("Gather", sequence, number, axis=0) for sequence in sequences]
        return [go_on, *_call(graph, body, [*tensors[:fixed], *carry, *items])]

    kinds = body.out_avals
    inner = _subgraph(graph, step, [_STEP, _GO_ON, *kinds[:carried]], [_GO_ON, *kinds])
    start = (graph.size(parameters["length"]), graph.constant(True, bool))
    results = graph.op_with_outputs(
        len(kinds), "Loop", *start, *tensors[fixed : fixed + carried], body=inner
    )
    return results[:carried] + [graph.flip(result, backwards) for result in results[carried:]]


@rule("while", takes_bool=True)
def _while(graph: Graph, equation: Equation, *tensors: str) -> list[str]:
    test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    if test.out_avals[0].shape:
        raise Unsupported("a loop that runs for another number of steps for each example")
    tested = equation.params["cond_nconsts"]
    fixed = tested + equation.params["body_nconsts"]

    def step(number: str, go_on: str, *carry: str) -> list[str]:
        results = _call(graph, body, [*tensors[tested:fixed], *carry])
        return [*_call(graph, test, [*tensors[:tested], *results]), *results]

    kinds = body.out_avals
    inner = _subgraph(graph, step, [_STEP, _GO_ON, *kinds], [_GO_ON, *kinds])
    (go_on,) = _call(graph, test, [*tensors[:tested], *tensors[fixed:]])
    return graph.op_with_outputs(len(kinds), "Loop", "", go_on, *tensors[fixed:], body=inner)


@rule("cond", takes_bool=True)
def _cond(graph: Graph, equation: Equation, which: str, *tensors: str) -> list[str]:
    branches = equation.params["branches"]
    kinds = branches[0].out_avals

    def choose_from(first: int) -> list[str]:
        if first == len(branches) - 1:
            return _call(graph, branches[first], tensors)
        return graph.op_with_outputs(
            len(kinds),
            "If",
            graph.op("Equal", which, graph.constant(first, "int32")),
            then_branch=_subgraph(graph, lambda: _call(graph, branches[first], tensors), [], kinds),
            else_branch=_subgraph(graph, lambda: choose_from(first + 1), [], kinds),
        )

    return choose_from(0)


def _call(graph: Graph, traced: Any, tensors: Sequence[str]) -> list[str]:
    pairs = zip(tensors, traced.in_avals, strict=True)
    results = translate(graph, traced, [Value(tensor, kind.shape) for tensor, kind in pairs])
    return [
        graph.expanded(result, kind.shape)
        for result, kind in zip(results, traced.out_avals, strict=True)
    ]


def _subgraph(
    graph: Graph, emit: Callable[..., list[str]], inputs: Sequence[Any], outputs: Sequence[Any]
) -> onnx.GraphProto:
    def described(names: list[str], kinds: Sequence[Any]) -> list[onnx.ValueInfoProto]:
        pairs = zip(names, kinds, strict=True)
        return [tensor_info(name, working_dtype(kind.dtype), kind.shape) for name, kind in pairs]

    parameters = [graph.new_name("parameter") for _ in inputs]
    with graph.collecting([]) as nodes:
        # Each result must come from a node of this graph.
        results = [graph.op("Identity", result) for result in emit(*parameters)]
    return helper.make_graph(
        nodes, graph.new_name("body"), described(parameters, inputs), described(results, outputs)
    )
