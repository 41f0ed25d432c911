"""The largest arrays of a step and the worst padding, each with its layer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tpufit.console import format_bytes
from tpufit.findings import Finding
from tpufit.models.interface import array_bytes
from tpufit.planning.compilation import Buffer, Compilation
from tpufit.planning.inspection import LayerNames
from tpufit.program.program import Program
from tpufit.runtime import jaxprs

_SHOWN = 5
_SMALLEST_WASTE = 1 << 20
_WASTE_WORTH_A_WARNING = 0.03
_SHORT_NAMES = {"float": "f", "bfloat": "bf", "int": "s", "uint": "u", "bool": "pred"}


@dataclass(frozen=True)
class LayerBuffer:
    """One device's part of an array. `bytes` includes the padding, where that is known."""

    layer: str | None
    shape: str
    bytes: int
    padding_bytes: int = 0


def compiled_buffers(
    compilation: Compilation, program: Program, layers: LayerNames
) -> list[LayerBuffer]:
    # Weights, and gradients that are summed in one go, carry no layer's name or the wrong one.
    owners = defaultdict(list)
    for owner, _, shape in _arguments(program, layers):
        owners[shape].append(owner)

    inputs = {c.shape: f"input {name}" for name, c in program.workload.columns.items() if c.shape}

    def layer_of(buffer: Buffer) -> str | None:
        named, alike = layers.of_operation(buffer.origin), owners[buffer.shape]
        return alike[0] if alike and named not in alike else named or inputs.get(buffer.shape[1:])

    return [
        LayerBuffer(
            layer_of(buffer),
            _describe(buffer.dtype, buffer.shape),
            buffer.bytes,
            buffer.bytes - buffer.unpadded_bytes,
        )
        for buffer in compilation.buffers
    ]


def traced_buffers(program: Program, layers: LayerNames, *, trace: bool) -> list[LayerBuffer]:
    """The arrays before padding and fusion, for a step that the compiler has not laid out."""
    arrays = _arguments(program, layers)
    rows = program.workload.batch_size // program.plan.microbatches
    for equation, scope in jaxprs.equations(program.train_call().trace().jaxpr) if trace else ():
        for aval in (value.aval for value in equation.outvars):
            if getattr(aval, "shape", ())[:1] == (rows,) and (layer := layers.in_scope(scope)):
                shape = (math.ceil(rows / program.placement.mesh.size), *aval.shape[1:])
                arrays.append((layer, str(aval.dtype), shape))
    return [
        LayerBuffer(owner, _describe(dtype, shape), array_bytes(shape, dtype))
        for owner, dtype, shape in arrays
        if not dtype.startswith(("key", "["))
    ]


def largest(buffers: Iterable[LayerBuffer]) -> list[LayerBuffer]:
    return _top(buffers, lambda buffer: buffer.bytes)


def most_padded(buffers: Iterable[LayerBuffer]) -> list[LayerBuffer]:
    wasteful = (buffer for buffer in buffers if buffer.padding_bytes >= _SMALLEST_WASTE)
    return _top(wasteful, lambda buffer: buffer.padding_bytes)


def padding_findings(padded: list[LayerBuffer], limit: int) -> list[Finding]:
    for buffer in padded:
        expansion = buffer.bytes / max(1, buffer.bytes - buffer.padding_bytes)
        if buffer.padding_bytes >= _WASTE_WORTH_A_WARNING * limit and expansion >= 2:
            message = (
                f"{buffer.shape} in {buffer.layer or 'the step'} takes "
                f"{format_bytes(buffer.bytes)}, {expansion:.0f} times its size: a TPU rounds one "
                "axis up to a multiple of 128 and another to a multiple of 8."
            )
            fix = (
                "Bring the channels, or the batch on each device, towards 128. A strided first "
                "layer with more channels often costs no more memory."
            )
            return [Finding("padding-waste", message, fix)]
    return []


def _top(buffers: Iterable[LayerBuffer], size: Callable[[LayerBuffer], int]) -> list[LayerBuffer]:
    """One buffer for each layer, since a layer's gradient is as large as its output."""
    by_layer: dict[str | None, LayerBuffer] = {}
    for buffer in sorted(buffers, key=size, reverse=True):
        by_layer.setdefault(buffer.layer, buffer)
    return list(by_layer.values())[:_SHOWN]


def _arguments(program: Program, layers: LayerNames) -> list[tuple[str | None, str, tuple]]:
    """The owner, dtype and shape on one device of each weight and each column of a batch."""
    weights = zip(program.variables.weights, program.abstract_state().weights, strict=True)
    arrays = [
        (layers.of_operation(variable.path), array)
        for variables, group in weights
        for variable, array in zip(variables, group, strict=True)
    ]
    arrays += [(f"input {name}", array) for name, array in program.train_call().batch.items()]
    return [(owner, a.dtype.name, a.sharding.shard_shape(a.shape)) for owner, a in arrays]


def _describe(dtype: str, shape: tuple[int, ...]) -> str:
    kind = dtype.rstrip("0123456789")
    return f"{_SHORT_NAMES.get(kind, kind)}{dtype[len(kind) :]}[{','.join(map(str, shape))}]"
