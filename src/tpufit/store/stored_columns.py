"""Fetch the rows of one column from the shards, in the way that is fastest for their size."""

import bisect
import copy
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tpufit.columns import Column
from tpufit.store.encoded_images import EncodedImage, UnreadImage
from tpufit.store.encodings import Encoding
from tpufit.store.kept_images import KeptImage, Shelf, UnreadFile, is_keeping
from tpufit.store.manifest import fits_shape
from tpufit.store.shards import ShardFile

# From this size on, a system call for each row costs little beside the copy.
_LARGE_ROW_BYTES = 64 << 10


class UnreadSamples:
    """A long row of one axis, such as a sound, of which a slice reads only its own part."""

    def __init__(self, file: ShardFile, start: int, length: int, dtype: str) -> None:
        self._file, self._start = file, start
        self.shape, self.dtype = (length,), np.dtype(dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, part: slice) -> np.ndarray:
        first, end, _ = part.indices(len(self))
        size = self.dtype.itemsize
        return self._file.read(self._start + first * size, (end - first) * size).view(self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


StoredImage = EncodedImage | KeptImage | UnreadImage
StoredRow = np.ndarray | StoredImage | UnreadSamples


class ShardColumn:
    """One column's rows in one shard, which lie from the byte `start` on."""

    def __init__(self, file: ShardFile, name: str, column: Column) -> None:
        self.file, self._column = file, column
        self._layout = layout = file.entry["columns"][name]
        self._rows, self.start = file.entry["rows"], layout["at"]
        self.is_image = layout["stored"] == "image"
        self.encoding = (
            Encoding.plain("uint8") if self.is_image else Encoding.from_json(column.dtype, layout)
        )
        self._shape = tuple(layout["shape"]) if "shape" in layout else None
        self._row_bytes = self.encoding.row_bytes(math.prod(self._shape or ()))
        is_bytes = self.encoding == Encoding.plain("uint8")
        self._holds_rgb_bytes = is_bytes and column.shape[2:] == (3,)

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        """Where each row starts, in bytes from the first."""
        counts = self.file.read(self._layout["offsets_at"], 8 * (self._rows + 1)).view(np.int64)
        return counts // 8 if self.encoding.pair else counts * self.encoding.row_bytes(1)

    @functools.cached_property
    def _shapes(self) -> np.ndarray:
        size = 8 * self._rows * len(self._column.shape)
        shapes = self.file.read(self._layout["shapes_at"], size).view(np.int64)
        shapes = shapes.reshape(self._rows, -1)
        ends = (shapes.min(axis=0), shapes.max(axis=0))
        if shapes.min() < 1 or not all(fits_shape(end, self._column.shape) for end in ends):
            raise self.file.damaged("its shapes differ from those in the manifest")
        return shapes

    def example(self, row: int, to_crop: bool = False) -> StoredRow:
        if to_crop and len(self._column.shape) == 1 and self.encoding.is_plain:
            start, length = self._span(row)
            if self.encoding.row_bytes(length) >= _LARGE_ROW_BYTES:
                return UnreadSamples(self.file, start, length, self._column.dtype)
        if self._shape is not None:
            if to_crop and self._holds_rgb_bytes:
                start = self.start + row * self._row_bytes
                return UnreadImage(self.file.read_into, start, self._shape)
            out = np.empty(self._shape, self._column.dtype)
            self.read_run(row, out.reshape(1, -1))
            return out
        read, start, size, shape = self.find(row)
        content = read(start, size)
        if self.is_image:
            return EncodedImage(content.tobytes(), shape)
        if len(content) != self.encoding.row_bytes(math.prod(shape)):
            raise self.file.damaged(f"row {row} has {len(content):,} bytes for the shape {shape}")
        out = np.empty(shape, self._column.dtype)
        self.encoding.decode_into(content[None], out.reshape(1, -1))
        return out

    def find(self, row: int) -> UnreadFile:
        """Where a row is, in a column whose rows differ in size."""
        start, end = self._offsets[row : row + 2].tolist()
        return self.file.read, self.start + start, end - start, tuple(self._shapes[row].tolist())

    def _span(self, row: int) -> tuple[int, int]:
        """The first byte and the length of a plain row of one axis."""
        if self._shape is not None:
            return self.start + row * self._row_bytes, self._shape[0]
        start, end = self._offsets[row : row + 2].tolist()
        return self.start + start, (end - start) // self.encoding.row_bytes(1)

    def rows(self, first: int, count: int) -> np.ndarray | list[EncodedImage]:
        """Consecutive rows as a writer takes them; one at a time where their sizes differ."""
        if self._shape is None:
            example = self.example(first)
            return [example] if isinstance(example, EncodedImage) else np.asarray(example)[None]
        out = np.empty((count, *self._shape), self._column.dtype)
        self.read_run(first, out.reshape(count, -1))
        return out

    def read_run(self, first: int, out: np.ndarray) -> None:
        """Fill `out`, contiguous and of two axes, with consecutive rows."""
        start = self.start + first * self._row_bytes
        if self.encoding.is_plain:
            self.file.read_into(start, out.view(np.uint8).reshape(-1))
        else:
            content = self.file.read(start, len(out) * self._row_bytes)
            self.encoding.decode_into(content.reshape(len(out), -1), out)

    def in_bytes(self, column: Column, high: float) -> "ShardColumn":
        """A view of two-valued rows, which gives 1 for `high` and 0 for the other value."""
        assert self.encoding.pair
        view, (first, second) = copy.copy(self), self.encoding.pair
        view._column = column
        view.encoding = Encoding("uint8", "bit", pair=(int(first == high), int(second == high)))
        return view

    def mapped_rows(self, rows: np.ndarray) -> np.ndarray:
        """The stored bytes of every row, of which only the small `rows` may be read."""
        size = self._row_bytes
        mapped = self.file.mapped(self.start + rows * size, size)
        return mapped[self.start : self.start + self._rows * size].reshape(self._rows, size)


class StoredColumn:
    """A column over all the shards.

    Large rows are read one by one. Small rows are gathered, from mapped files or from memory.
    """

    def __init__(self, files: Sequence[ShardFile], name: str, column: Column) -> None:
        self.column = column
        self._parts = [ShardColumn(file, name, column) for file in files]
        self._starts: list[int] = np.cumsum([0, *(file.entry["rows"] for file in files)]).tolist()
        self.is_image = self._parts[0].is_image
        self.has_small_rows = not (
            self.is_image or column.is_ragged or column.nbytes >= _LARGE_ROW_BYTES
        )
        # Small rows are gathered in this encoding, so that one call decodes them all.
        encodings = {part.encoding for part in self._parts}
        self._encoding = encodings.pop() if len(encodings) == 1 else Encoding.plain(column.dtype)
        self.gathered_row_bytes = self._encoding.row_bytes(math.prod(column.shape))
        self._memory: np.ndarray | None = None
        self._unloaded = set(range(len(files)))
        self._loading = threading.Lock()
        self._shelf = Shelf(self._find, self._starts[-1]) if self.is_image else None

    def keep_in_memory(self) -> None:
        """Load each shard's rows when the first of them is asked for."""
        self._memory = np.empty((self._starts[-1], self.gathered_row_bytes), np.uint8)

    @property
    def wide_pair(self) -> np.ndarray | None:
        """The low and the high value, if the rows are large, hold no others, and are not bytes."""
        pairs, column = [part.encoding.pair or () for part in self._parts], self.column
        values = sorted({value for pair in pairs for value in pair})
        is_wide = np.dtype(column.dtype).itemsize > 1 and not self.has_small_rows
        if not is_wide or column.is_ragged or not all(pairs) or len(values) > 2:
            return None
        return np.array([values[0], values[-1]], column.dtype)

    def in_bytes(self) -> "StoredColumn":
        """A view that gives each value's place in `wide_pair`."""
        high = max(value for part in self._parts for value in part.encoding.pair or ())
        view = copy.copy(self)
        view.column = Column(self.column.shape, "uint8")
        view._parts = [part.in_bytes(view.column, high) for part in self._parts]
        return view

    def examples(self, indices: list[int], to_crop: bool = False) -> Iterator[StoredRow]:
        """Each is read when it is reached."""
        if self._shelf and is_keeping():
            return self._shelf.images(indices)
        return map(self.example, indices, itertools.repeat(to_crop))

    def example(self, index: int, to_crop: bool = False) -> StoredRow:
        shard = bisect.bisect_right(self._starts, index) - 1
        return self._parts[shard].example(index - self._starts[shard], to_crop)

    def _find(self, index: int) -> UnreadFile:
        shard = bisect.bisect_right(self._starts, index) - 1
        return self._parts[shard].find(index - self._starts[shard])

    def read_into(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Fill the contiguous `out` from a column of arrays that share one shape."""
        flat = out.reshape(len(indices), -1)
        if not self.has_small_rows:
            for slot, index in enumerate(indices.tolist()):
                shard = bisect.bisect_right(self._starts, index) - 1
                self._parts[shard].read_run(index - self._starts[shard], flat[slot : slot + 1])
        elif self._encoding.is_plain:
            self._gather(indices, flat.view(np.uint8))
        else:
            stored = np.empty((len(indices), self.gathered_row_bytes), np.uint8)
            self._gather(indices, stored)
            self._encoding.decode_into(stored, flat)

    def _gather(self, indices: np.ndarray, out: np.ndarray) -> None:
        if self._memory is not None:
            if self._unloaded:
                self._load(indices, self._memory)
            self._memory.take(indices, axis=0, out=out, mode="clip")
            return
        for shard, slots in self._by_shard(indices):
            part, rows = self._parts[shard], indices[slots] - self._starts[shard]
            stored = part.mapped_rows(rows)
            if part.encoding != self._encoding:
                values = np.empty((len(rows), math.prod(self.column.shape)), self.column.dtype)
                part.encoding.decode_into(stored[rows], values)
                out[slots] = values.view(np.uint8)
            elif len(slots) == len(out):
                stored.take(rows, axis=0, out=out, mode="clip")
            else:
                out[slots] = stored.take(rows, axis=0)

    def _load(self, indices: np.ndarray, memory: np.ndarray) -> None:
        for shard, _ in self._by_shard(indices):
            with self._loading:
                if shard not in self._unloaded:
                    continue
                part, rows = self._parts[shard], memory[slice(*self._starts[shard : shard + 2])]
                if part.encoding == self._encoding:
                    part.file.read_into(part.start, rows.reshape(-1))
                else:
                    part.read_run(0, rows.view(self.column.dtype))
                self._unloaded.remove(shard)

    def _by_shard(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each shard that holds some of `indices`, and their positions in ascending order."""
        shards = np.searchsorted(self._starts, indices, side="right") - 1
        order = np.argsort(shards, kind="stable")
        cuts = np.searchsorted(shards[order], np.arange(len(self._starts))).tolist()
        for shard in range(len(self._parts)):
            if cuts[shard] < cuts[shard + 1]:
                yield shard, order[cuts[shard] : cuts[shard + 1]]


def read_ids(file: ShardFile) -> list[str]:
    layout = file.entry["ids"]
    ends = file.read(layout["offsets_at"], 8 * (file.entry["rows"] + 1)).view(np.int64).tolist()
    text = file.read(layout["at"], ends[-1]).tobytes()
    return [text[a:b].decode(errors="replace") for a, b in itertools.pairwise(ends)]
