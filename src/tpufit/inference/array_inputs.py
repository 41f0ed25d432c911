"""NumPy files and tables of numbers, as the inputs of a model that was trained on arrays."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from tpufit.data.columns import Arrays, Column, check_inputs
from tpufit.errors import TpufitError
from tpufit.features.array_files import main_array, open_stack, read_headers
from tpufit.features.bad_files import BAD_FILE, bad_file
from tpufit.features.column_names import ID_NAMES, LABEL_NAMES
from tpufit.features.listing import (
    ARRAY_SUFFIXES,
    TABLE_SUFFIXES,
    join_examples,
    list_files,
    name_examples,
    suffix_of,
)
from tpufit.features.tables import Table, read_table
from tpufit.inference.bundle import Bundle
from tpufit.inference.examples import ArrayExamples, Examples, Unreadable


def open_array_files(paths: Sequence[Path], bundle: Bundle) -> Examples:
    """One file may stack the examples or be a table. Of several files, each is one example."""
    by_path = []
    for path in paths:
        if not path.exists():
            raise TpufitError("no-examples", f"{path} does not exist.", "Check the path.")
        if len(paths) == 1 and path.is_file() and suffix_of(path.name) in TABLE_SUFFIXES:
            return _open_table(read_table(path), bundle)
        found = [f for f in list_files(path) if suffix_of(f.name) in ARRAY_SUFFIXES]
        if not found:
            raise TpufitError(
                "bad-data",
                f"{bundle.path} was trained on arrays, so it does not know how to read {path}.",
                "Pass .npy or .npz files or a table of numbers, prepared like the training data. "
                "A model that is trained on a packed dataset reads raw files by itself.",
            )
        by_path.append(name_examples(path, found, found))
    ids, files = zip(*join_examples(paths, by_path), strict=True)
    if len(files) == 1:
        arrays = _read(files[0], bundle)
        if not _is_one_example(arrays, bundle):
            check_inputs({name: Column.of_batch(a) for name, a in arrays.items()}, bundle.inputs)
            return ArrayExamples(arrays)
    return _FileExamples(files, ids, bundle)


class _FileExamples(Examples):
    def __init__(self, files: Sequence[Path], ids: Sequence[str], bundle: Bundle) -> None:
        self._files, self._bundle, self.count = files, bundle, len(files)
        self.ids: Sequence[str] = ids

    def subset(self, positions: Sequence[int]) -> "_FileExamples":
        files, ids = [self._files[p] for p in positions], [self.ids[p] for p in positions]
        return _FileExamples(files, ids, self._bundle)

    def batches(self, size: int) -> Iterator[Arrays | Unreadable]:
        rows: list[Arrays] = []
        for position, file in enumerate(self._files):
            try:
                row = {name: np.array(a) for name, a in _read(file, self._bundle).items()}
                if not _is_one_example(row, self._bundle):
                    takes = {
                        name: list(c.declared_shape) for name, c in self._bundle.inputs.items()
                    }
                    raise bad_file(file, f"it holds {_shapes(row)}, and one example is {takes}")
            except TpufitError as error:
                if error.code != BAD_FILE:
                    raise
                yield Unreadable(position, error)
                continue
            if rows and (len(rows) == size or _shapes(row) != _shapes(rows[0])):
                yield _stacked(rows)
                rows = []
            rows.append(row)
        if rows:
            yield _stacked(rows)


def _shapes(arrays: Arrays) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in arrays.items()}


def _stacked(rows: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _is_one_example(arrays: Arrays, bundle: Bundle) -> bool:
    return all(
        arrays[name].ndim == len(column.shape)
        and arrays[name].shape[column.bucketed :] == column.shape[column.bucketed :]
        for name, column in bundle.inputs.items()
    )


def _read(path: Path, bundle: Bundle) -> Arrays:
    """Inputs in a dict are found by their keys, and those in a list as `np.savez` names them."""
    if len(bundle.inputs) == 1:
        return {name: open_stack(path, main_array(path)[0]) for name in bundle.inputs}
    keys = {name: unquote(name.removeprefix("x/").replace("#", "arr_")) for name in bundle.inputs}
    stored = read_headers(path)
    if not set(keys.values()) <= set(stored):
        raise bad_file(
            path,
            f"it has the arrays {[key for key in stored if key]}, "
            f"and the model takes {list(keys.values())}",
            "Save the inputs under those names with np.savez.",
        )
    return {name: open_stack(path, key) for name, key in keys.items()}


def _open_table(table: Table, bundle: Bundle) -> Examples:
    """Each row is an example, flattened. Columns of ids and of labels may stand beside it."""
    name, column = next(iter(bundle.inputs.items()))
    width, columns = math.prod(column.shape), list(range(len(table.header)))
    id_column = None
    if len(columns) > width:
        unnamed = [0] if table.header[0] in ("", "Unnamed: 0") else []
        id_column = next(iter(table.find(ID_NAMES) or unnamed), None)
        labels = table.find(LABEL_NAMES)[:1]
        for spare in (id_column, *unnamed, *labels):
            if len(columns) > width and spare in columns:
                columns.remove(spare)
    if len(bundle.inputs) > 1 or len(columns) != width or not table.rows:
        takes = {name: list(c.shape) for name, c in bundle.inputs.items()}
        raise TpufitError(
            "input-mismatch",
            f"{table.path} has {len(table.rows):,} rows of {len(columns)} inputs "
            f"({[table.header[c] for c in columns]!s:.200}); the model takes {takes}.",
            "Keep the training data's columns in their order, and at most a column named id.",
        )
    numbers = np.empty((len(table.rows), width))
    for values, row, line in zip(numbers, table.rows, table.lines, strict=True):
        try:
            values[:] = [float(row[c]) for c in columns]
        except ValueError as error:
            raise TpufitError(
                "bad-table",
                f"{table.path}, line {line:,}: {error}.",
                "Fill every cell with a number that has a decimal point and no separators.",
            ) from error
    ids = None if id_column is None else table.values(id_column)
    return ArrayExamples({name: numbers.reshape(-1, *column.shape)}, ids)
