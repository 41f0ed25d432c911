"""Read the buffers of a compiled program, with their padding, out of its text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"(?:ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\](?:\{([\d,]*)(?::([^}]*))?\})?")
_FUSED = re.compile(r" fusion\(.*?calls=%?([\w.\-]+)|to_apply=%?([\w.\-]+)")
_ORIGIN = re.compile(r'op_name="([^";]*)')
# These only name memory that another instruction has produced.
_VIEWS = {"get-tuple-element", "tuple", "bitcast", "while", "conditional", "call", "opt-barrier"}


class Buffer(NamedTuple):
    """An array in one device's main memory, and the traced operation that it comes from."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int
    unpadded_bytes: int
    origin: str


def buffers_in(text: str) -> Iterator[Buffer]:
    """Values inside a fusion never reach memory, so only the other computations are read."""
    fused = {name for match in _FUSED.findall(text) for name in match}
    origins: dict[str, str] = {}
    is_fused = is_entry = False
    for line in text.splitlines():
        if header := _HEADER.match(line):
            is_fused, is_entry = header[1] in fused, line.startswith("ENTRY")
        if is_fused or not (instruction := _INSTRUCTION.match(line)):
            continue
        name, arrays, opcode, rest = instruction.groups()
        # The copies that the compiler adds have no origin, so they take their operand's.
        origin, operand = _ORIGIN.search(rest), re.search(r"%([\w.\-]+)", rest)
        origins[name] = origin[1] if origin else origins.get(operand[1] if operand else "", "")
        if (
            opcode in _VIEWS
            or opcode.endswith("-start")
            or (opcode == "parameter" and not is_entry)
        ):
            continue
        for dtype, lengths, order, tiling in _ARRAY.findall(arrays):
            if "S(" not in tiling:  # Any other memory space is on the chip.
                shape, bits = _numbers(lengths), _bits(dtype)
                padded = padded_size(shape, _numbers(order), tiling) * bits // 8
                yield Buffer(dtype, shape, padded, math.prod(shape) * bits // 8, origins[name])


def padded_size(shape: tuple[int, ...], minor_to_major: tuple[int, ...], tiling: str) -> int:
    """The elements that an array takes up once its innermost axes are rounded up to a tile."""
    tile = re.match(r"T\(([\d,]+)\)", tiling)
    if tile is None:
        return math.prod(shape)
    steps = _numbers(tile[1])[::-1]
    lengths = [shape[axis] for axis in minor_to_major] + [1] * len(steps)
    rounded = [
        math.ceil(length / step) * step for length, step in zip(lengths, steps, strict=False)
    ]
    return math.prod(rounded) * math.prod(lengths[len(steps) :])


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in text.split(",") if number)


def _bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8
