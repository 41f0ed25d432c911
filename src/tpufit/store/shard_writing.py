"""Check the rows of one part of a dataset, and cut them into Arrow IPC files of one batch each."""

import array
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tpufit.columns import Column, columns_from_json, columns_to_json
from tpufit.errors import TpufitError
from tpufit.store.encoded_images import EncodedImage
from tpufit.store.encodings import Encoding, ValueRange
from tpufit.store.manifest import DTYPES, MOST_AXES, Manifest, digest
from tpufit.store.row_digests import RowDigest
from tpufit.store.shards import ShardFile, file_opener
from tpufit.store.stored_columns import ShardColumn, read_ids

BLOCK_BYTES = 1 << 20

# Labels and other short rows stay as they are, since there is little to save.
_MOST_VALUES_LEFT_PLAIN = 100
_VALUES_RECODED_AT_ONCE = 1 << 22
# Arrow would pack booleans into bits across rows, and has no bfloat16.
_ARROW_STAND_INS = {"bool": "uint8", "bfloat16": "uint16", "bit": "bool"}
# Larger chunks are taken in pieces, so that a memmap is never copied whole.
_MOST_PIECE_BYTES = 16 << 20

Rows = np.ndarray | Sequence[EncodedImage]


class PartWriter:
    """Writes one split to `folder`; the training part has the name "".

    Args:
        number: For the names of all its shards, which otherwise count from 0.
        digests: Whether each shard gets a digest of its rows, which costs a call for each row.
    """

    def __init__(
        self,
        name: str,
        folder: Path,
        ragged: bool,
        shard_bytes: int,
        number: int | None = None,
        digests: bool = False,
    ) -> None:
        self.name, self._folder, self._number = name, folder, number
        self._ragged, self._shard_bytes, self._digests = ragged, shard_bytes, digests
        self.rows = 0
        self.shards: list[Manifest] = []
        self._columns: dict[str, Column] = {}
        self._images: set[str] = set()
        self._has_ids = False
        self._builder = _ShardBuilder(digests)
        self._saved_unfinished: Manifest | None = None
        folder.mkdir(exist_ok=True)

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
        images = {name for name, rows in checked.items() if not isinstance(rows, np.ndarray)}
        self._check(
            {name: _columns_of(rows) for name, rows in checked.items()},
            images,
            ids is not None,
            f"Example {self.rows:,}" + ("" if ids is None else f" ({ids[0]})"),
        )
        step = self._rows_a_piece(checked)
        for start in range(0, count, step):
            part = slice(start, start + step)
            piece = {name: _native(checked[name][part]) for name in self._columns}
            ranges = _value_ranges(piece)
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

    def adopt(self, state: Manifest) -> None:
        """Go on with the finished shards of another writer, whose `snapshot` is `state`."""
        if state["shards"]:
            columns = {name: {each} for name, each in columns_from_json(state["columns"]).items()}
            self._check(columns, set(state["images"]), state["has_ids"], f"Example {self.rows:,}")
            self.shards += state["shards"]
            self.rows += sum(shard["rows"] for shard in state["shards"])

    def _check(
        self, chunk: Mapping[str, set[Column]], images: set[str], has_ids: bool, where: str
    ) -> None:
        """Refuse rows that differ from the earlier ones, and note shapes that may."""
        if not self.rows:
            self._images, self._has_ids = images, has_ids
        elif chunk.keys() != self._columns.keys() or images != self._images:
            raise _bad_data(
                f"{where} has the columns {sorted(chunk)}, with {sorted(images)} encoded; "
                f"earlier ones have {sorted(self._columns)}, with {sorted(self._images)} encoded."
            )
        elif self._has_ids != has_ids:
            raise _bad_data(f"{where} and the earlier ones do not all have an id.")
        columns = dict(self._columns)
        for name, forms in chunk.items():
            for new in forms:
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
            self.shards.append(self._write_shard())
        self._builder = _ShardBuilder(self._digests)

    def _write_shard(self) -> Manifest:
        number = len(self.shards) if self._number is None else self._number
        return self._builder.write(self._folder, number)

    def describe(self) -> Manifest:
        columns = columns_to_json(self._columns)
        return {"columns": columns, "block_bytes": BLOCK_BYTES, "shards": self.shards}

    def snapshot(self) -> Manifest:
        """Save the unfinished shard without ending it, so that no cut depends on the clock."""
        self._saved_unfinished = None
        if self._builder.rows:
            self._saved_unfinished = self._write_shard()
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
            self._builder.add(piece, _value_ranges(piece), ids and ids[start : start + count])


class _ShardBuilder:
    """The rows of the shard that is being filled. They take about `bytes` of memory."""

    def __init__(self, has_digest: bool) -> None:
        self.rows = self.bytes = 0
        self._digest = RowDigest() if has_digest else None
        self._columns: dict[str, Any] = {}
        self._ids = _Strings()
        self._has_ids = False

    def bytes_with(self, chunk: Mapping[str, Rows], ranges: Mapping[str, ValueRange]) -> int:
        """The shard's size if it took `chunk`, which may force a wider encoding on every row."""
        for name, rows in chunk.items():
            if name not in self._columns:
                is_array = isinstance(rows, np.ndarray)
                self._columns[name] = _ArrayColumn(rows.dtype.name) if is_array else _ImageColumn()  # type: ignore[union-attr]
        return sum(column.bytes_with(chunk[n], ranges[n]) for n, column in self._columns.items())

    def add(
        self, chunk: Mapping[str, Rows], ranges: Mapping[str, ValueRange], ids: Sequence[str] | None
    ) -> None:
        self.bytes = self.bytes_with(chunk, ranges)
        for name, column in self._columns.items():
            column.add(chunk[name], ranges[name])
        self._has_ids = ids is not None
        self._ids.extend(names := [name.encode(errors="backslashreplace") for name in ids or ()])
        if self._digest:
            self._digest.add(chunk, names if self._has_ids else None)
        self.rows += len(next(iter(chunk.values())))

    def write(self, folder: Path, number: int) -> Manifest:
        """Write the rows so far, and return the shard's entry for the manifest."""
        layouts: dict[str, Manifest] = {}
        fields, arrays = [], []
        for name, column in self._columns.items():
            layouts[name], values, shapes = column.to_arrow()
            metadata = {"tpufit": json.dumps(layouts[name])}
            fields.append(pa.field(name, values.type, nullable=False, metadata=metadata))
            arrays.append(values)
            if shapes is not None:
                sizes = pa.array(shapes.astype(np.int64).reshape(-1))
                arrays.append(pa.FixedSizeListArray.from_arrays(sizes, shapes.shape[1]))
                fields.append(pa.field(f"{name}.shape", arrays[-1].type, nullable=False))
        if self._has_ids:
            arrays.append(self._ids.as_type(pa.large_string()))
            fields.append(pa.field("id", pa.large_string(), nullable=False))
        path, schema = folder / "shard.partial", pa.schema(fields)
        with path.open("wb") as sink, pa.ipc.new_file(sink, schema) as writer:
            writer.write_batch(pa.record_batch(arrays, schema=schema))
        ids = _note_positions(path, layouts)
        with path.open("rb") as file:
            blocks = list(map(xxhash.xxh3_64_hexdigest, iter(lambda: file.read(BLOCK_BYTES), b"")))
        path = path.replace(folder / f"part-{number:05d}-{digest(blocks)}.arrow")
        return {
            "file": path.name,
            "rows": self.rows,
            "bytes": path.stat().st_size,
            "columns": layouts,
            "ids": ids,
            "xxh3": blocks,
        } | ({"digest": self._digest.hex()} if self._digest else {})


class _Run(NamedTuple):
    """Consecutive rows of one shape in one encoding."""

    shape: tuple[int, ...]
    encoding: Encoding
    content: bytearray

    @property
    def rows(self) -> int:
        return len(self.content) // self.encoding.row_bytes(math.prod(self.shape))

    def recoded(self, encoding: Encoding) -> Iterator[memoryview]:
        if encoding == self.encoding:
            yield memoryview(self.content)
            return
        values = math.prod(self.shape)
        stored = np.frombuffer(self.content, np.uint8).reshape(self.rows, -1)
        step = max(1, _VALUES_RECODED_AT_ONCE // values)
        for start in range(0, len(stored), step):
            part = stored[start : start + step]
            decoded = np.empty((len(part), values), encoding.dtype)
            self.encoding.decode_into(part, decoded)
            yield encoding.encode(decoded).data


class _ArrayColumn:
    """Rows in the smallest encoding that was enough when they came; the last one holds for all."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._runs: list[_Run] = []
        self._range: ValueRange | None = None
        self._values = 0

    def range_with(self, added: ValueRange) -> ValueRange:
        return self._range.joined(added) if self._range else added

    def bytes_with(self, rows: np.ndarray, added: ValueRange) -> int:
        encoding = self.range_with(added).smallest_encoding(self._dtype)
        return encoding.row_bytes(self._values + rows.size)

    def add(self, rows: np.ndarray, added: ValueRange) -> None:
        self._range = self.range_with(added)
        encoding = self._range.smallest_encoding(self._dtype)
        if not self._runs or self._runs[-1][:2] != (rows.shape[1:], encoding):
            self._runs.append(_Run(rows.shape[1:], encoding, bytearray()))
        self._runs[-1].content.extend(encoding.encode(rows.reshape(len(rows), -1)).data)
        self._values += rows.size

    def to_arrow(self) -> tuple[Manifest, pa.Array, np.ndarray | None]:
        """The layout, the Arrow column and, if they differ, the rows' shapes."""
        encoding, content = self._runs[-1].encoding, self._runs[0].content
        if len(self._runs) > 1:
            content = bytearray()
            for run in self._runs:
                for part in run.recoded(encoding):
                    content.extend(part)
        kind = pa.from_numpy_dtype(np.dtype(_ARROW_STAND_INS.get(encoding.stored, encoding.stored)))
        count = 8 * len(content) // kind.bit_width
        values = pa.Array.from_buffers(kind, count, [None, pa.py_buffer(content)])
        counts = [run.rows for run in self._runs]
        if len({run.shape for run in self._runs}) == 1:
            shape = self._runs[0].shape
            if shape:
                values = pa.FixedSizeListArray.from_arrays(values, count // sum(counts))
            return encoding.to_json() | {"shape": list(shape)}, values, None
        sizes = [8 * encoding.row_bytes(math.prod(r.shape)) // kind.bit_width for r in self._runs]
        offsets = np.cumsum([0, *np.repeat(sizes, counts)])
        shapes = np.repeat([run.shape for run in self._runs], counts, axis=0)
        return encoding.to_json(), pa.LargeListArray.from_arrays(offsets, values), shapes


class _Strings:
    def __init__(self) -> None:
        self.content, self._offsets = bytearray(), array.array("q", [0])

    def extend(self, items: Sequence[bytes]) -> None:
        ends = itertools.accumulate(map(len, items), initial=len(self.content))
        self._offsets.extend(itertools.islice(ends, 1, None))
        self.content += b"".join(items)

    def as_type(self, kind: pa.DataType) -> pa.Array:
        buffers = [None, pa.py_buffer(self._offsets.tobytes()), pa.py_buffer(self.content)]
        return pa.Array.from_buffers(kind, len(self._offsets) - 1, buffers)


class _ImageColumn:
    def __init__(self) -> None:
        self._files = _Strings()
        self._shapes = array.array("q")

    def bytes_with(self, rows: Sequence[EncodedImage], added: ValueRange) -> int:
        return len(self._files.content) + sum(len(image.content) for image in rows)

    def add(self, rows: Sequence[EncodedImage], added: ValueRange) -> None:
        self._files.extend([image.content for image in rows])
        for image in rows:
            self._shapes.extend(image.shape)

    def to_arrow(self) -> tuple[Manifest, pa.Array, np.ndarray | None]:
        shapes = np.array(self._shapes).reshape(-1, 3)
        return {"stored": "image"}, self._files.as_type(pa.large_binary()), shapes


def _value_ranges(chunk: Mapping[str, Rows]) -> dict[str, ValueRange]:
    return {
        name: ValueRange.of(rows)
        if isinstance(rows, np.ndarray) and rows.size > _MOST_VALUES_LEFT_PLAIN * len(rows)
        else ValueRange(0, 0)
        for name, rows in chunk.items()
    }


def _note_positions(path: Path, layouts: dict[str, Manifest]) -> Manifest | None:
    """Add to `layouts` where Arrow put each buffer, and return the same for the ids.

    With these positions a reader needs no Arrow metadata, which it could not trust unverified.
    """
    with pa.memory_map(str(path)) as file:
        content = file.read_buffer()
    columns = iter(pa.ipc.open_file(content).get_batch(0).columns)

    def position(buffer: pa.Buffer) -> int:
        return buffer.address - content.address if buffer.size else 0

    def variable(column: pa.Array) -> Manifest:
        return {"at": position(column.buffers()[-1]), "offsets_at": position(column.buffers()[1])}

    for layout in layouts.values():
        if "shape" in layout:
            layout["at"] = position(next(columns).buffers()[-1])
        else:
            layout |= variable(next(columns))
            layout["shapes_at"] = position(next(columns).buffers()[-1])
    return next(map(variable, columns), None)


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
