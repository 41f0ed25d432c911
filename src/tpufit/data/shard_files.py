"""The bytes of one shard. No byte is handed out before its block has matched its checksum."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from tpufit.data.manifest import Manifest
from tpufit.errors import TpufitError
from tpufit.files import damaged

# Well below the usual limit of 1,024 descriptors for a process, or 256 on macOS.
_MOST_OPEN_FILES = 128
_BLOCK_LOCKS = 16


class _OpenFile:
    """A file that closes when the last reader lets go of it."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self._seeking = threading.Lock()
        self.descriptor = self._file.fileno()
        weakref.finalize(self, self._file.close)

    def read_at(self, start: int, out: np.ndarray) -> int:
        if hasattr(os, "preadv"):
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
            file = self._open_file(self.path)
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
