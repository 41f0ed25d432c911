"""Arrays and memmaps as a source. Only the rows of a batch are ever copied."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
import xxhash

from tpufit.columns import (
    ROLES,
    TABLE_INPUT,
    Arrays,
    Column,
    flatten,
    from_tensor,
    unflatten,
    with_unit_weights,
)
from tpufit.data.indexed import IndexedSource
from tpufit.errors import TpufitError

# Larger arrays are recognised by evenly spaced rows, so that a resume does not read them all.
_MOST_HASHED_BYTES = 2 << 30
_HASHED_BYTES_AT_ONCE = 8 << 20


class ArraySource(IndexedSource):
    """`x`, `y` and `sample_weight`, each an array or a nest of arrays with equally many rows."""

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None) -> None:
        leaves: dict[str, Any] = {}
        for role, nest in zip(ROLES, (x, y, with_unit_weights(sample_weight)), strict=True):
            leaves |= flatten(nest, role)
        self._arrays = {name: _as_array(name, leaf) for name, leaf in leaves.items()}
        self.columns = {name: Column.of_batch(array) for name, array in self._arrays.items()}
        lengths = {name: len(array) for name, array in self._arrays.items()}
        if x is None or len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise TpufitError(
                "bad-data",
                f"The arrays have these numbers of rows: {lengths}.",
                "Give x and every other array one row for each example, and at least one row.",
            )
        self._length = max(lengths.values())

    def __len__(self) -> int:
        return self._length

    @classmethod
    def of_inputs(cls, arrays: Arrays) -> Self:
        """The inputs among a batch's `arrays`, under their names, so that no step compiles anew."""
        return cls(unflatten(arrays, "x")).named_like(arrays)

    def named_like(self, columns: Collection[str]) -> Self:
        """A pair of inputs gets the names of an example and its columns, if `columns` has those."""
        names = {"x/#0": "x", "x/#1": TABLE_INPUT}
        if {*names.values()} <= {*columns} and names.keys() == self.columns.keys():
            self._arrays = {names[name]: array for name, array in self._arrays.items()}
            self.columns = {names[name]: column for name, column in self.columns.items()}
        return self

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        for name, target in out.items():
            array = self._arrays[name]
            if array.flags.c_contiguous and array.flags.aligned and array.dtype == target.dtype:
                # The default mode writes to a temporary first. Callers keep the indices in range.
                np.take(array, indices, axis=0, out=target, mode="clip")
            else:
                # `take` would start by making a contiguous copy of the whole array.
                target[...] = array[indices]

    def _stored_inputs(self, indices: np.ndarray, others: Arrays, to_crop: bool) -> list[Any]:
        if not to_crop:
            return super()._stored_inputs(indices, others, to_crop)
        self.read_into(indices, others)
        return [self._arrays["x"][index] for index in indices.tolist()]

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for _, array in sorted(self._arrays.items()):
            rows = array[:: array.nbytes // _MOST_HASHED_BYTES + 1]
            at_once = max(1, _HASHED_BYTES_AT_ONCE // max(1, array[:1].nbytes))
            for start in range(0, len(rows), at_once):
                digest.update(rows[start : start + at_once].tobytes())
        return digest.hexdigest()


def is_array_data(data: Any) -> bool:
    if isinstance(data, list):
        return 1 <= len(data) <= len(ROLES) and all(hasattr(part, "shape") for part in data)
    return isinstance(data, tuple | Mapping) or hasattr(data, "__array__")


def from_array_data(data: Any) -> ArraySource:
    """Read `(x, y)`, `(x, y, sample_weight)`, a dict with those keys, or `x` alone."""
    if isinstance(data, Mapping) and "x" in data and set(data) <= set(ROLES):
        return ArraySource(**data)
    if not isinstance(data, tuple | list):
        return ArraySource(data)
    if not 1 <= len(data) <= len(ROLES):
        raise TpufitError(
            "bad-data",
            f"The data is a tuple of {len(data)} parts.",
            "Pass (x, y) or (x, y, sample_weight); several inputs go in x, as in ([a, b], y).",
        )
    return ArraySource(*data)


def _as_array(name: str, leaf: Any) -> np.ndarray:
    fix = "Pass numbers of one shape, with the examples along the first axis."
    try:
        array = np.asarray(from_tensor(leaf))
    except (ValueError, TypeError) as error:
        raise TpufitError("bad-data", f"{name} is not an array: {error}", fix) from error
    if array.ndim == 0 or not (array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"):
        raise TpufitError(
            "bad-data", f"{name} has the dtype {array.dtype} and the shape {array.shape}.", fix
        )
    return array
