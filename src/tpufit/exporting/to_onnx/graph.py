"""An ONNX graph under construction, with shapes that may be symbolic."""

import ast
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

Shape = tuple[Any, ...]

_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_FUNCTIONS = {"max": "Max", "min": "Min", "mod": "Mod"}


class Unsupported(Exception):
    """Something that has no ONNX form. `scopes` are the layers around it, outermost first."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what
        self.scopes: list[str] = []


class Value(NamedTuple):
    """A tensor in the graph.

    Attributes:
        shape: What is really stored. It broadcasts to the traced shape, and is expanded only for
            an operator that needs it: that keeps biases and scales small enough to be fused.
        scalar: The number, if the tensor is a constant of rank 0.
        imaginary: The second tensor of a complex value, which ONNX Runtime has no type for.
    """

    name: str
    shape: Shape
    scalar: Any = None
    imaginary: "Value | None" = None


def working_dtype(dtype: Any) -> np.dtype:
    """What `dtype` is computed in. ONNX Runtime has few kernels for the narrow types."""
    name = str(dtype)
    if name.startswith("key"):
        raise Unsupported("random numbers at inference")
    if name == "bool":
        return np.dtype(bool)
    if "int" in name:
        return np.dtype("int64" if name in ("uint32", "int64", "uint64") else "int32")
    return np.dtype("float32")


def is_static(size: Any) -> bool:
    return isinstance(size, int | np.integer)


def tensor_info(name: str, dtype: Any, shape: Shape) -> onnx.ValueInfoProto:
    sizes = [int(size) if is_static(size) else str(size) for size in shape]
    return helper.make_tensor_value_info(name, element_type(dtype), sizes)


def element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Graph:
    def __init__(self) -> None:
        self.constants: dict[str, np.ndarray] = {}
        self.nodes: list[onnx.NodeProto] = []
        self._top_nodes = self.nodes
        self._numbers = itertools.count()
        self._small_constants: dict[Any, str] = {}
        self._sizes: dict[str, str] = {}

    def new_name(self, hint: str) -> str:
        return f"{hint}_{next(self._numbers)}"

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.op_with_outputs(1, operator, *inputs, **attributes)[0]

    def op_with_outputs(
        self, count: int, operator: str, *inputs: str, **attributes: Any
    ) -> list[str]:
        outputs = [self.new_name(operator) for _ in range(count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    @contextlib.contextmanager
    def collecting(self, nodes: list[onnx.NodeProto]) -> Iterator[list[onnx.NodeProto]]:
        """Send new nodes to `nodes`, as for the body of a loop."""
        outer, self.nodes = self.nodes, nodes
        try:
            yield nodes
        finally:
            self.nodes = outer

    def constant(self, content: Any, dtype: Any) -> str:
        array = np.asarray(content, dtype)
        key = (array.dtype.name, array.shape, array.tobytes()) if array.size <= 8 else None
        if key in self._small_constants:
            return self._small_constants[key]
        name = self.new_name("constant")
        self.constants[name] = array
        if key is not None:
            self._small_constants[key] = name
        return name

    def cast(self, name: str, dtype: Any) -> str:
        return self.op("Cast", name, to=element_type(dtype))

    def sizes(self, sizes: Sequence[Any]) -> str:
        """A vector of int64 from numbers and symbolic sizes."""
        if all(map(is_static, sizes)):
            return self.constant(sizes, "int64")
        return self.op("Concat", *map(self._size, sizes), axis=0)

    def size(self, size: Any) -> str:
        """One size, as an int64 of rank 0."""
        if is_static(size):
            return self.constant(size, "int64")
        return self.op("Squeeze", self._size(size), self.sizes([0]))

    def learn_sizes(self, name: str, shape: Shape) -> None:
        """Read the symbolic sizes from the graph's input `name`."""
        for axis, size in enumerate(shape):
            if not is_static(size) and str(size) not in self._sizes:
                self._sizes[str(size)] = self.op("Shape", name, start=axis, end=axis + 1)

    def reshape(self, name: str, before: Shape, after: Sequence[Any]) -> str:
        if tuple(before) == tuple(after):
            return name
        if sum(not is_static(size) for size in after) == 1 and 0 not in after:
            after = [size if is_static(size) else -1 for size in after]
        return self.op("Reshape", name, self.sizes(after), allowzero=int(0 in after))

    def transpose(self, name: str, order: Sequence[int]) -> str:
        order = [int(axis) for axis in order]
        return name if order == sorted(order) else self.op("Transpose", name, perm=order)

    def unsqueeze(self, name: str, axes: Sequence[int]) -> str:
        return self.op("Unsqueeze", name, self.sizes(axes)) if axes else name

    def pad(self, name: str, padding: Sequence[Sequence[Any]], filling: str) -> str:
        """Add (low, high) entries to each axis; negative numbers cut."""
        edges = [pair[side] for side in (0, 1) for pair in padding]
        if all(edge == 0 for edge in edges):
            return name
        return self.op("Pad", name, self.sizes(edges), filling)

    def flip(self, name: str, axes: Sequence[int]) -> str:
        if not axes:
            return name
        last, beyond_first = self.sizes([-1] * len(axes)), self.sizes([-(2**62)] * len(axes))
        return self.op("Slice", name, last, beyond_first, self.sizes(axes), last)

    def expanded(self, value: Value, shape: Shape) -> str:
        if value.shape == tuple(shape):
            return value.name
        return self.op("Expand", value.name, self.sizes(shape))

    def _size(self, size: Any) -> str:
        text = str(size)
        if text not in self._sizes:
            # At the top, so that every loop body can see it. A symbolic size has no public
            # structure, but prints as the expression that `jax.export.symbolic_shape` reads.
            with self.collecting(self._top_nodes):
                expression = ast.parse(text.replace("^", "**").strip(), mode="eval").body
                self._sizes[text] = self._evaluate(expression)
        return self._sizes[text]

    def _evaluate(self, expression: ast.expr) -> str:
        match expression:
            case ast.Constant(value=number):
                return self.constant([number], "int64")
            case ast.Name(id=name):
                return self._sizes[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.op("Neg", self._evaluate(operand))
            case ast.BinOp(left=left, op=operator, right=right):
                return self.op(_OPERATORS[type(operator)], *map(self._evaluate, (left, right)))
            case ast.Call(func=ast.Name(id="floordiv"), args=arguments):
                top, bottom = map(self._evaluate, arguments)
                return self.op("Div", self.op("Sub", top, self.op("Mod", top, bottom)), bottom)
            case ast.Call(func=ast.Name(id=name), args=arguments) if name in _FUNCTIONS:
                return self.op(_FUNCTIONS[name], *map(self._evaluate, arguments))
        raise Unsupported(f"the size {ast.unparse(expression)}")
