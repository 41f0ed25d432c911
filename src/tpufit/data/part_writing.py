"""One part of a dataset being written (the main one or a split): check rows, cut shards."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpufit.data.columns import Column, columns_from_json, columns_to_json
from tpufit.data.encoded_images import EncodedImage
from tpufit.data.manifest import DTYPES, MOST_AXES, Manifest
from tpufit.data.shard_building import BLOCK_BYTES, Rows, ShardBuilder, value_ranges
from tpufit.data.shard_files import ShardFile, file_opener
from tpufit.data.stored_columns import ShardColumn, read_ids
from tpufit.errors import TpufitError

# Larger chunks are taken in pieces, so that a memmap is never copied whole.
_MOST_PIECE_BYTES = 16 << 20


class PartWriter:
    def __init__(self, name: str, folder: Path, ragged: bool, shard_bytes: int) -> None:
        self.name, self._folder = name, folder
        self._ragged, self._shard_bytes = ragged, shard_bytes
        self.rows = 0
        self.shards: list[Manifest] = []
        self._columns: dict[str, Column] = {}
        self._images: set[str] = set()
        self._has_ids = False
        self._builder = ShardBuilder()
        self._saved_unfinished: Manifest | None = None
        folder.mkdir(exist_ok=True)

    @property
    def written_bytes(self) -> int:
        return sum(shard["bytes"] for shard in self.shards)

    @property
    def waiting_bytes(self) -> int:
        return self._builder.bytes

    @property
    def rows_differ(self) -> bool:
        return self._ragged or bool(self._images)

    def add(self, chunk: Mapping[str, Any], ids: Sequence[str] | None) -> Iterator[None]:
        """Take the rows of `chunk`, yielding after each piece of them."""
        checked = {name: _as_rows(name, rows) for name, rows in chunk.items()}
        lengths = {name: len(rows) for name, rows in checked.items()}
        counts = {*lengths.values(), *([] if ids is None else [len(ids)])}
        if not checked or len(counts) != 1:
            raise _bad_data(f"The columns have these numbers of rows: {lengths}.")
        count = counts.pop()
        if count == 0:
            return
        self._check(checked, ids)
        step = self._rows_a_piece(checked)
        for start in range(0, count, step):
            part = slice(start, start + step)
            piece = {name: _native(checked[name][part]) for name in self._columns}
            ranges = value_ranges(piece)
            if self._builder.bytes_with(piece, ranges) > self._shard_bytes:
                self.end_shard()
            self._builder.add(piece, ranges, None if ids is None else list(map(str, ids[part])))
            self.rows += min(step, count - start)
            yield

    def _rows_a_piece(self, chunk: Mapping[str, Rows]) -> int:
        row_bytes = sum(
            rows[:1].nbytes if isinstance(rows, np.ndarray) else max(len(i.content) for i in rows)
            for rows in chunk.values()
        )
        return max(1, min(_MOST_PIECE_BYTES, self._shard_bytes) // max(1, row_bytes))

    def _check(self, chunk: Mapping[str, Rows], ids: Sequence[str] | None) -> None:
        """Refuse rows that differ from the earlier ones, and note shapes that may."""
        where = f"Example {self.rows:,}" + ("" if ids is None else f" ({ids[0]})")
        images = {name for name, rows in chunk.items() if not isinstance(rows, np.ndarray)}
        if not self.rows:
            self._images, self._has_ids = images, ids is not None
        elif chunk.keys() != self._columns.keys() or images != self._images:
            raise _bad_data(
                f"{where} has the columns {sorted(chunk)}, with {sorted(images)} encoded; "
                f"earlier ones have {sorted(self._columns)}, with {sorted(self._images)} encoded."
            )
        elif self._has_ids != (ids is not None):
            raise _bad_data(f"{where} and the earlier ones do not all have an id.")
        columns = dict(self._columns)
        for name, rows in chunk.items():
            for new in _columns_of(rows):
                old = columns.setdefault(name, new)
                if new == old:
                    continue
                may_differ = (self._ragged or name in images) and len(new.shape) == len(old.shape)
                if new.dtype != old.dtype or not may_differ:
                    raise _bad_data(f"{where} has {name} as {new}, but earlier ones have {old}.")
                sizes = zip(old.shape, new.shape, strict=True)
                columns[name] = Column(tuple(a if a == b else -1 for a, b in sizes), old.dtype)
        self._columns = columns

    def end_shard(self) -> None:
        if self._builder.rows:
            self.shards.append(self._builder.write(self._folder, len(self.shards)))
        self._builder = ShardBuilder()

    def describe(self) -> Manifest:
        columns = columns_to_json(self._columns)
        return {"columns": columns, "block_bytes": BLOCK_BYTES, "shards": self.shards}

    def snapshot(self) -> Manifest:
        """Save the unfinished shard without ending it, so that no cut depends on the clock."""
        self._saved_unfinished = None
        if self._builder.rows:
            self._saved_unfinished = self._builder.write(self._folder, len(self.shards))
        return self.describe() | {
            "unfinished": self._saved_unfinished,
            "images": sorted(self._images),
            "has_ids": self._has_ids,
        }

    def files(self) -> list[Path]:
        """The files that the last snapshot refers to."""
        entries = [*self.shards, self._saved_unfinished]
        return [self._folder / entry["file"] for entry in entries if entry]

    def restore(self, state: Manifest) -> None:
        self._columns, self._images = columns_from_json(state["columns"]), set(state["images"])
        self.shards, self._saved_unfinished = state["shards"], state["unfinished"]
        self._has_ids = state["has_ids"]
        for entry in self.shards:
            self._open(entry).verify()
        if self._saved_unfinished:
            self._refill(self._open(self._saved_unfinished))
        self.rows = sum(entry["rows"] for entry in self.shards) + self._builder.rows

    def _open(self, entry: Manifest) -> ShardFile:
        return ShardFile(entry, BLOCK_BYTES, lambda: self._folder / entry["file"], file_opener())

    def _refill(self, file: ShardFile) -> None:
        parts = {name: ShardColumn(file, name, column) for name, column in self._columns.items()}
        ids = read_ids(file) if self._has_ids else None
        step = 1
        if not self.rows_differ:
            step = max(1, _MOST_PIECE_BYTES // sum(c.nbytes for c in self._columns.values()))
        for start in range(0, file.entry["rows"], step):
            count = min(step, file.entry["rows"] - start)
            piece = {name: part.rows(start, count) for name, part in parts.items()}
            self._builder.add(piece, value_ranges(piece), ids and ids[start : start + count])


def _as_rows(name: str, rows: Any) -> Rows:
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], EncodedImage):
        return rows
    array = np.asarray(rows)
    has_values = 0 not in array.shape[1:] and 1 <= array.ndim <= MOST_AXES + 1
    if array.dtype.name not in DTYPES or not has_values:
        raise TpufitError(
            "bad-data",
            f"{name} has the dtype {array.dtype} and the shape {array.shape[1:]}.",
            "Give every example at least one number in each column.",
        )
    return array


def _native(rows: Rows) -> Rows:
    return np.ascontiguousarray(rows, rows.dtype.name) if isinstance(rows, np.ndarray) else rows


def _columns_of(rows: Rows) -> set[Column]:
    if isinstance(rows, np.ndarray):
        return {Column.of_batch(rows)}
    return {Column(tuple(map(int, image.shape)), "uint8") for image in rows}


def _bad_data(message: str) -> TpufitError:
    return TpufitError(
        "bad-data", message, "Give every example the same columns, shapes and dtypes."
    )
