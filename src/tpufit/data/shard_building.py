"""Collect encoded rows, and write them as an Arrow IPC file of one record batch."""

import array
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tpufit.data.encoded_images import EncodedImage
from tpufit.data.encodings import Encoding, ValueRange
from tpufit.data.manifest import Manifest, digest

BLOCK_BYTES = 1 << 20
# Labels and other short rows stay as they are, since there is little to save.
_MOST_VALUES_LEFT_PLAIN = 100
_VALUES_RECODED_AT_ONCE = 1 << 22
# Arrow would pack booleans into bits across rows, and has no bfloat16.
_ARROW_STAND_INS = {"bool": "uint8", "bfloat16": "uint16", "bit": "bool"}

Rows = np.ndarray | Sequence[EncodedImage]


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

    def append(self, item: bytes) -> None:
        self.content += item
        self._offsets.append(len(self.content))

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
        for image in rows:
            self._files.append(image.content)
            self._shapes.extend(image.shape)

    def to_arrow(self) -> tuple[Manifest, pa.Array, np.ndarray | None]:
        shapes = np.array(self._shapes).reshape(-1, 3)
        return {"stored": "image"}, self._files.as_type(pa.large_binary()), shapes


def value_ranges(chunk: Mapping[str, Rows]) -> dict[str, ValueRange]:
    return {
        name: ValueRange.of(rows)
        if isinstance(rows, np.ndarray) and rows.size > _MOST_VALUES_LEFT_PLAIN * len(rows)
        else ValueRange(0, 0)
        for name, rows in chunk.items()
    }


class ShardBuilder:
    """The rows of the shard that is being filled. They take about `bytes` of memory."""

    def __init__(self) -> None:
        self.rows = self.bytes = 0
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
        for name in ids or ():
            self._ids.append(name.encode(errors="backslashreplace"))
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
