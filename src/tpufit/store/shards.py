"""Read shards from a disk or a bucket. No byte is handed out before it matches its checksum."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from tpufit.console import format_bytes, say
from tpufit.errors import TpufitError
from tpufit.files import PathLike, damaged
from tpufit.storage import transfers
from tpufit.storage.bucket_path import BucketPath
from tpufit.store.manifest import MANIFEST_FILE, Manifest

# Well below the usual limit of 1,024 descriptors for a process, or 256 on macOS.
_MOST_OPEN_FILES = 128
_BLOCK_LOCKS = 16
# A look at the labels or at a few examples then costs no download of the whole dataset.
_BLOCKS_BEFORE_CACHING = 8
_BLOCKS_IN_MEMORY = 64
_READ_ATTEMPTS = 3
_HAS_PREADV = hasattr(os, "preadv")

Locate = Callable[[str], Path | BucketPath]


def locator(path: PathLike) -> Locate:
    """A function from a name in the dataset, such as `validation/part-...`, to its file."""
    if (url := BucketPath.of(path)) is None:
        return Path(path).absolute().joinpath
    folder, objects = transfers.current_version(url, MANIFEST_FILE)
    transfers.require_manifest(url, objects, MANIFEST_FILE)
    return lambda name: folder / name


class _OpenFile:
    """A file that closes when the last reader lets go of it."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self._seeking = threading.Lock()
        self.descriptor = self._file.fileno()
        weakref.finalize(self, self._file.close)

    def read_at(self, start: int, out: np.ndarray) -> int:
        if _HAS_PREADV:
            return os.preadv(self.descriptor, [out.data], start)
        with self._seeking:
            self._file.seek(start)
            return self._file.readinto(out.data)


def file_opener() -> Callable[[Path], _OpenFile]:
    """Opens files for the shards of one dataset, and keeps the latest of them open."""
    return functools.lru_cache(_MOST_OPEN_FILES)(_OpenFile)


class ShardFile:
    """Reads a shard on demand. Each block is verified once, unless the file changes."""

    def __init__(
        self,
        entry: Manifest,
        block_bytes: int,
        locate: Callable[[], Path],
        open_file: Callable[[Path], _OpenFile],
    ) -> None:
        self.entry, self._block_bytes = entry, block_bytes
        self._locate, self._open_file = locate, open_file
        self._path: Path | None = None
        self._locating = threading.Lock()
        self._verified = bytearray(len(entry["xxh3"]))
        self._verifying = [threading.Lock() for _ in range(_BLOCK_LOCKS)]
        self._stamp: tuple[int, int] | None = None
        self._mapped: np.ndarray | None = None
        # Asking `open_file` each time would double the time for which a read holds the interpreter.
        self._still_open: Callable[[], _OpenFile | None] = lambda: None

    @property
    def path(self) -> Path:
        if self._path is None:
            with self._locating:
                self._path = self._path or self._locate()
        return self._path

    def damaged(self, reason: str) -> TpufitError:
        return damaged("dataset", self.path, reason)

    def check(self) -> None:
        """Notice a file that is missing, has another size, or was written to since it was read."""
        try:
            # Held in a name: the loser of a race to open it is not cached, and would close.
            file = self._open_file(self.path)
            status = os.fstat(file.descriptor)
        except OSError as error:
            raise self._unreadable(error) from error
        if status.st_size != self.entry["bytes"]:
            raise self.damaged(f"it has {status.st_size:,} of {self.entry['bytes']:,} bytes")
        if self._stamp != (status.st_ino, status.st_mtime_ns):
            if self._stamp is not None:
                self._verified, self._mapped = bytearray(len(self._verified)), None
            self._stamp = (status.st_ino, status.st_mtime_ns)

    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fill the bytes `out` by a system call, which cannot end in SIGBUS as a mapping can."""
        if not self._verified[-1]:
            self._first_look()
        end = start + len(out)
        if not 0 <= start <= end <= self.entry["bytes"]:
            raise self.damaged(f"it points to the bytes {start:,} to {end:,}, outside itself")
        self._read_unverified(start, out)
        first, stop = start // self._block_bytes, -(-end // self._block_bytes)
        if self._verified.find(0, first, stop) >= 0:
            self._verify(range(first, stop), start, out)

    def read(self, start: int, size: int) -> np.ndarray:
        if not 0 <= size <= self.entry["bytes"]:
            raise self.damaged(f"it gives an example a size of {size:,} bytes")
        content = np.empty(size, np.uint8)
        self.read_into(start, content)
        return content

    def mapped(self, starts: np.ndarray, size: int) -> np.ndarray:
        """The whole file, of which `size` bytes (a block at most) from each start may be read."""
        self.check()
        if 0 in self._verified:
            self._first_look()
            blocks = np.concatenate([starts, starts + size - 1]) // self._block_bytes
            self._verify(blocks[np.frombuffer(self._verified, np.uint8)[blocks] == 0].tolist())
        mapped = self._mapped
        if mapped is None:
            try:
                # Unlike Python's own, Arrow's mappings keep no descriptor open.
                with pa.memory_map(str(self.path)) as file:
                    mapped = self._mapped = np.frombuffer(file.read_buffer(), np.uint8)
            except OSError as error:
                raise self._unreadable(error) from error
            if len(mapped) != self.entry["bytes"]:
                self._mapped = None
                raise self.damaged("it was replaced while it was being read")
        return mapped

    def verify(self) -> None:
        """Read every block now, whether or not it was verified before."""
        self.check()
        self._verified = bytearray(len(self._verified))
        self._verify(range(len(self._verified)))

    def _first_look(self) -> None:
        self.check()
        # Arrow's header and footer, which no row might otherwise touch.
        self._verify([0, len(self._verified) - 1])

    def _verify(
        self, blocks: Iterable[int], start: int = 0, at_hand: np.ndarray | None = None
    ) -> None:
        """`at_hand` holds the bytes from `start` on, which need not be read a second time."""
        for block in blocks:
            with self._verifying[block % _BLOCK_LOCKS]:
                if self._verified[block]:
                    continue
                first = block * self._block_bytes
                end = min(first + self._block_bytes, self.entry["bytes"])
                if at_hand is not None and start <= first and end <= start + len(at_hand):
                    content = at_hand[first - start : end - start]
                else:
                    content = np.empty(end - first, np.uint8)
                    self._read_unverified(first, content)
                if xxhash.xxh3_64_hexdigest(content.data) != self.entry["xxh3"][block]:
                    raise self.damaged(f"bytes {first:,} to {end:,} do not match their checksum")
                self._verified[block] = 1

    def _read_unverified(self, start: int, out: np.ndarray) -> None:
        try:
            if (file := self._still_open()) is None:
                self._still_open = weakref.ref(file := self._open_file(self.path))
            done = file.read_at(start, out)
            while done < len(out) and (more := file.read_at(start + done, out[done:])):
                done += more
        except OSError as error:
            raise self._unreadable(error) from error
        if done < len(out):
            self.check()
            raise self.damaged(f"it ends at byte {start + done:,}")

    def _unreadable(self, error: OSError) -> TpufitError:
        is_missing = isinstance(error, FileNotFoundError)
        return self.damaged("it is missing" if is_missing else f"it cannot be read ({error})")


def open_shard(
    entry: Manifest,
    block_bytes: int,
    file: Path | BucketPath,
    open_file: Callable[[Path], _OpenFile],
) -> ShardFile:
    if isinstance(file, BucketPath):
        return _BucketShard(entry, block_bytes, file, open_file)
    return ShardFile(entry, block_bytes, lambda: file, open_file)


class _BucketShard(ShardFile):
    """Fetches single blocks, until so many are wanted that caching the whole shard pays."""

    def __init__(
        self,
        entry: Manifest,
        block_bytes: int,
        url: BucketPath,
        open_file: Callable[[Path], _OpenFile],
    ) -> None:
        super().__init__(entry, block_bytes, self._cached_path, open_file)
        self._url = url
        self._cached: transfers.CacheEntry | None = None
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
            is_cached = not self._touched and transfers.holds(self._url.name)
            self._touched.update(wanted_blocks)
            is_worth_it = len(self._touched) > min(_BLOCKS_BEFORE_CACHING, len(self._verified) // 2)
            if (is_cached or is_worth_it) and not self._has_tried_caching:
                self._cached, self._has_tried_caching = self._download(), True
        return self._cached is not None

    def _download(self) -> transfers.CacheEntry | None:
        if (stored := self._url.stat()) is None:
            raise self.damaged("it is missing")
        objects = {self._url.name: stored}
        if (entry := transfers.reserve(objects)) is None:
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
        with ThreadPoolExecutor(transfers.TRANSFER_THREADS) as pool:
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
        f"Warning: {dataset} does not fit in the cache of {format_bytes(transfers.limit_bytes())}, "
        "so the rest is read from the bucket each time. "
        f"If the disk has room, raise {transfers.LIMIT_VARIABLE}."
    )
