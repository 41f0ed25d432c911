"""The columns that every item of a source must have, and the lengths that it is padded to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tpufit.data.columns import Arrays, Column, convert
from tpufit.errors import TpufitError

_SHORTEST_BUCKET = 32


@dataclass(frozen=True)
class Buckets:
    """`lengths`, and past them powers of two, unless the user `chose` the lengths."""

    lengths: tuple[int, ...] = ()
    chosen: bool = False

    def holding(self, length: int) -> int:
        fitting = [bucket for bucket in self.lengths if bucket >= length]
        return min(fitting, default=max(_SHORTEST_BUCKET, 1 << (length - 1).bit_length()))

    def __str__(self) -> str:
        if self.chosen:
            return ", ".join(map(str, self.lengths))
        first = self.holding(1)
        second = self.holding(first + 1)
        return f"{first}, {second}, {self.holding(second + 1)} and so on"


@dataclass(frozen=True)
class Schema:
    columns: dict[str, Column]
    buckets: Buckets

    @classmethod
    def of(
        cls,
        chunks: Sequence[Arrays],
        chosen: Sequence[int] | None,
        like: Mapping[str, Column],
        inherited: Buckets | None,
    ) -> Self:
        """Infer from `chunks`. Data that goes with training data is padded `like` that is."""
        first = chunks[0]
        lengths = {name: _lengths(chunks, name) for name in first}
        varying = {name for name in first if len(lengths[name]) > 1}
        varying |= {name for name in first if name in like and like[name].bucketed}
        if chosen and not varying:
            # No difference has shown yet, so the sequences are whatever is as long as the input.
            of_input = next(lengths[name] for name in first if name.startswith("x"))
            varying = {name for name in first if lengths[name] == of_input}
        varying = {name for name in varying if lengths[name]}
        fixed = [like[n].shape[:1] for n in varying if n in like and not like[n].bucketed]
        buckets = Buckets(tuple(chosen or sorted(set().union(*fixed))), bool(chosen))
        if inherited is not None and inherited.chosen and not chosen:
            buckets = inherited
        columns = {}
        for name, array in first.items():
            dtypes = {c[name].dtype for c in chunks if name in c and c[name].size} or {array.dtype}
            shape = array.shape[1:]
            if name in varying:
                longest = (
                    buckets.lengths[-1] if buckets.chosen else buckets.holding(max(lengths[name]))
                )
                shape = (longest, *shape[1:])
            columns[name] = Column(shape, np.result_type(*dtypes).name, name in varying)
        return cls(columns, buckets)

    @property
    def is_ragged(self) -> bool:
        return any(column.bucketed for column in self.columns.values())

    def conform(self, chunk: Arrays, where: str) -> Arrays:
        """`chunk` in the columns' dtypes, if it has their names and shapes."""
        if chunk.keys() != self.columns.keys():
            raise TpufitError(
                "bad-data",
                f"There is {list(chunk)} in {where}, but {list(self.columns)} in the first item.",
                "Give every item the same parts.",
            )
        for name, column in self.columns.items():
            self._check_shape(f"{name} in {where}", chunk[name].shape[1:], column)
        return {
            name: convert(f"{name} in {where}", chunk[name], column.dtype)
            for name, column in self.columns.items()
        }

    def _check_shape(self, what: str, shape: tuple[int, ...], column: Column) -> None:
        fits_but_for_length = len(shape) == len(column.shape) and shape[1:] == column.shape[1:]
        if column.bucketed and fits_but_for_length:
            if self.buckets.chosen and shape[0] > self.buckets.lengths[-1]:
                raise TpufitError(
                    "bad-data",
                    f"{what} is {shape[0]} long, and the buckets are {self.buckets}.",
                    "Nothing is cut off unasked. Add a longer bucket, or shorten it in the source.",
                )
        elif shape != column.shape:
            raise TpufitError(
                "bad-data",
                f"{what} has the shape {list(shape)} for each example, "
                f"but earlier items have {list(column.declared_shape)}.",
                "If lengths are meant to vary, pass tpufit.PythonData(source, buckets=[64, 256])."
                if fits_but_for_length
                else "Resize every example to one shape. Only the first axis can be padded.",
            )

    def join(self, chunks: Sequence[Arrays]) -> Arrays:
        """The rows of `chunks`, with sequences padded by zeros to the bucket of the longest."""
        joined = {}
        for name, column in self.columns.items():
            parts = [chunk[name] for chunk in chunks]
            if not column.bucketed:
                joined[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
                continue
            length = self.buckets.holding(max(part.shape[1] for part in parts))
            joined[name] = padded_rows(parts, length)
        return joined


def padded_rows(parts: Sequence[np.ndarray], length: int) -> np.ndarray:
    rows = np.zeros((sum(map(len, parts)), length, *parts[0].shape[2:]), parts[0].dtype)
    start = 0
    for part in parts:
        rows[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return rows


def as_chunk(item: Arrays, batched: bool, where: str) -> Arrays:
    if not batched:
        return {name: array[None] for name, array in item.items()}
    leading = {array.shape[:1] for array in item.values()}
    if len(leading) > 1 or () in leading:
        shapes = {name: list(array.shape) for name, array in item.items()}
        raise TpufitError(
            "bad-data",
            f"The parts of a batch need equally many rows, but {where} has the shapes {shapes}.",
            "If it gives single examples, pass tpufit.PythonData(source, batched=False).",
        )
    return item


def rows_of(chunk: Arrays) -> int:
    return len(next(iter(chunk.values())))


def _lengths(chunks: Iterable[Arrays], name: str) -> set[int]:
    return {chunk[name].shape[1] for chunk in chunks if name in chunk and chunk[name].ndim > 1}
