"""A digest of rows that does not depend on where shards end, or on how each encodes its values.

It is the sum of each row's hash times a power of one number, modulo 2 ** 64. So the digests of
shards that were written apart give that of the whole, and no row is read again.
"""

import array
import contextlib
import contextvars
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from tpufit.store.manifest import Manifest

_BASE = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64

_by_files = contextvars.ContextVar("by_files", default=False)


class RowDigest:
    """Of the rows of one shard."""

    def __init__(self) -> None:
        self._hashes: defaultdict[str | None, array.array[int]] = defaultdict(
            lambda: array.array("Q")
        )

    def add(self, chunk: Mapping[str, Any], ids: Sequence[bytes] | None) -> None:
        """Each column is a contiguous array, or a list of `EncodedImage`."""
        for name, rows in chunk.items():
            if isinstance(rows, np.ndarray):
                label = name + "".join(f" {size}" for size in rows.shape[1:])
                self._hash(name, label, rows.reshape(len(rows), -1).view(np.uint8))
            else:
                self._hash(name, name, (image.content for image in rows))
        if ids is not None:
            self._hash(None, "", ids)

    def hex(self) -> str:
        cells = np.array([*self._hashes.values()], np.uint64)
        powers = np.cumprod(np.full(cells.shape[1], _BASE, np.uint64))
        return f"{int((cells * powers).sum()):016x}"

    def _hash(self, column: str | None, label: str, cells: Iterable[Any]) -> None:
        seed = xxhash.xxh3_64_intdigest(label.encode(errors="backslashreplace"))
        self._hashes[column].extend(map(xxhash.xxh3_64_intdigest, cells, itertools.repeat(seed)))


def content_of(shards: Sequence[Manifest]) -> object:
    """What identifies the rows of `shards`: their digest or, if they have none, their files."""
    if _by_files.get() or not all("digest" in shard for shard in shards):
        return [shard["xxh3"] for shard in shards]
    total = rows = 0
    for shard in shards:
        total += int(shard["digest"], 16) * pow(_BASE, rows, _MODULUS)
        rows += shard["rows"]
    return f"{total % _MODULUS:016x}"


@contextlib.contextmanager
def known_by_files() -> Iterator[None]:
    """Within the block, a dataset has the fingerprint that it would have without digests."""
    token = _by_files.set(True)
    try:
        yield
    finally:
        _by_files.reset(token)
