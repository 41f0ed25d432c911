"""A shard in a bucket: read by verified blocks at first, and from the disk cache once it pays."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tpufit.console import format_bytes, say
from tpufit.data.manifest import Manifest
from tpufit.data.shard_files import ShardFile
from tpufit.errors import TpufitError
from tpufit.files import damaged
from tpufit.storage import cache
from tpufit.storage.bucket_path import BucketPath

# A look at the labels or at a few examples then costs no download of the whole dataset.
_BLOCKS_BEFORE_CACHING = 8
_BLOCKS_IN_MEMORY = 64
_READ_ATTEMPTS = 3


class BucketShard(ShardFile):
    def __init__(
        self, entry: Manifest, block_bytes: int, url: BucketPath, open_file: Callable[[Path], Any]
    ) -> None:
        super().__init__(entry, block_bytes, self._cached_path, open_file)
        self._url = url
        self._cached: cache.Entry | None = None
        self._has_tried_caching = False
        self._touched: set[int] = set()
        self._caching = threading.Lock()

    def damaged(self, reason: str) -> TpufitError:
        return damaged("dataset", str(self._url), reason)

    def check(self) -> None:
        if self._cached:
            super().check()

    def read_into(self, start: int, out: np.ndarray) -> None:
        size, end = self._block_bytes, start + len(out)
        if not 0 <= start <= end <= self.entry["bytes"]:
            raise self.damaged(f"it points to the bytes {start:,} to {end:,}, outside itself")
        blocks = range(start // size, -(-end // size))
        if self._is_on_disk(blocks):
            super().read_into(start, out)
            return
        for first, content in self._fetch(blocks):
            wanted = content[max(start - first, 0) : end - first]
            out[max(first - start, 0) :][: len(wanted)] = wanted

    def mapped(self, starts: np.ndarray, size: int) -> np.ndarray:
        if not self._cached:
            ends = np.concatenate([starts, starts + size - 1])
            blocks = np.unique(ends // self._block_bytes).tolist()
            if not self._is_on_disk(blocks):
                # Only the pages that are written to take memory.
                sparse = np.empty(self.entry["bytes"], np.uint8)
                for first, content in self._fetch(blocks):
                    sparse[first : first + len(content)] = content
                return sparse
        return super().mapped(starts, size)

    def verify(self) -> None:
        """Check what the bucket holds, whatever the cache does."""
        for block, checksum in enumerate(self.entry["xxh3"]):
            _block.__wrapped__(*self._describe(block), checksum)

    def _is_on_disk(self, wanted_blocks: Sequence[int]) -> bool:
        if self._has_tried_caching:
            return self._cached is not None
        with self._caching:
            # A shard's name holds a hash of its content.
            is_cached = not self._touched and cache.holds(self._url.name)
            self._touched.update(wanted_blocks)
            is_worth_it = len(self._touched) > min(_BLOCKS_BEFORE_CACHING, len(self._verified) // 2)
            if (is_cached or is_worth_it) and not self._has_tried_caching:
                self._cached, self._has_tried_caching = self._download(), True
        return self._cached is not None

    def _download(self) -> cache.Entry | None:
        if (stored := self._url.stat()) is None:
            raise self.damaged("it is missing")
        objects = {self._url.name: stored}
        if (entry := cache.reserve(objects)) is None:
            _say_cache_is_full(self._url.parent)
        else:
            entry.fill(self._url.parent, objects)
        return entry

    def _cached_path(self) -> Path:
        assert self._cached is not None
        return self._cached.folder / self._url.name

    def _describe(self, block: int) -> tuple[BucketPath, int, int]:
        first = block * self._block_bytes
        return self._url, first, min(first + self._block_bytes, self.entry["bytes"])

    def _fetch(self, blocks: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        def fetch(block: int) -> tuple[int, np.ndarray]:
            content = _block(*self._describe(block), self.entry["xxh3"][block])
            return block * self._block_bytes, np.frombuffer(content, np.uint8)

        if len(blocks) <= 1:
            yield from map(fetch, blocks)
            return
        with ThreadPoolExecutor(cache.TRANSFER_THREADS) as pool:
            yield from pool.map(fetch, blocks)


@functools.lru_cache(_BLOCKS_IN_MEMORY)
def _block(url: BucketPath, first: int, end: int, checksum: str) -> bytes:
    for _ in range(_READ_ATTEMPTS):
        if (content := url.read(first, end)) is None:
            raise damaged("dataset", str(url), "it is missing")
        if xxhash.xxh3_64_hexdigest(content) == checksum:
            return content
    raise damaged("dataset", str(url), f"bytes {first:,} to {end:,} do not match their checksum")


@functools.cache
def _say_cache_is_full(dataset: BucketPath) -> None:
    say(
        f"Warning: {dataset} does not fit in the cache of {format_bytes(cache.limit_bytes())}, so "
        "the rest is read from the bucket each time. "
        f"If the disk has room, raise {cache.LIMIT_VARIABLE}."
    )
