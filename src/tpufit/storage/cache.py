"""Verified local copies of objects, within a size cap that all processes share.

An entry is a folder named DIGEST-BYTES, so it counts in full from before its download starts.
Whoever uses an entry holds a shared lock on it, and entries that nobody holds go, oldest first.
"""

import contextlib
import os
import re
import shutil
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from tpufit.console import Progress
from tpufit.errors import TpufitError
from tpufit.files import cache_folder
from tpufit.storage.bucket_path import BucketPath, Stored

LIMIT_VARIABLE = "TPUFIT_CACHE_LIMIT"
TRANSFER_THREADS = 8

_ENTRY = re.compile(r"[0-9a-f]{32}-(\d+)")
_SIZE = re.compile(r"(\d+\.?\d*)\s*([kmgt]?)(i?)b?")


class Entry:
    """A cached folder, which stays on disk for as long as this object lives."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        os.utime(folder)
        self.folder = folder
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        _flock(descriptor, "LOCK_SH")

    def fill(self, source: BucketPath, objects: Mapping[str, Stored]) -> None:
        """Download each object that is missing here, or that has changed on disk."""

        def fetch(name: str) -> None:
            if not objects[name].matches(self.folder / name):
                (source / name).download(self.folder / name, objects[name])

        (self.folder / ".downloading").touch()
        with (
            locked(self.folder / ".downloading"),
            Progress(f"Fetching {source}", len(objects), "files") as progress,
            ThreadPoolExecutor(TRANSFER_THREADS) as pool,
        ):
            for _ in pool.map(fetch, objects):
                progress.advance()


def reserve(objects: Mapping[str, Stored], *, insist: bool = False) -> Entry | None:
    """The entry for `objects`, or None if entries in use leave no room and we do not `insist`."""
    size = sum(stored.size for stored in objects.values())
    contents = sorted((name, stored.size, stored.crc32c) for name, stored in objects.items())
    folder = _root() / f"{xxhash.xxh3_128_hexdigest(repr(contents).encode())}-{size}"
    with locked(folder.parent):
        return Entry(folder) if folder.exists() or _make_room(size) or insist else None


def holds(name: str) -> bool:
    """Whether some entry has a file of this name, which a look at the disk can tell."""
    return any((folder / name).exists() for folder in _entries())


def limit_bytes() -> int:
    """The cap: TPUFIT_CACHE_LIMIT, or half of the disk space that the cache could have."""
    text = os.environ.get(LIMIT_VARIABLE)
    if not text:
        return (shutil.disk_usage(_root()).free + sum(_entries().values())) // 2
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise TpufitError("bad-argument", f"{LIMIT_VARIABLE} is {text!r}.", "Write it as 40GB.")
    number, prefix, is_binary = match.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))


def _root() -> Path:
    root = cache_folder() / "buckets"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


def _entries() -> dict[Path, int]:
    matches = ((path, _ENTRY.fullmatch(path.name)) for path in _root().iterdir())
    return {path: int(match[1]) for path, match in matches if match}


def _make_room(size: int) -> bool:
    entries, limit = _entries(), limit_bytes()
    if size > limit:
        return False
    used = sum(entries.values())
    for folder in sorted(entries, key=lambda path: path.stat().st_mtime):
        if used + size <= limit:
            break
        with contextlib.suppress(BlockingIOError), locked(folder, wait=False):
            shutil.rmtree(folder)
            used -= entries[folder]
    return used + size <= limit


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flock(descriptor, "LOCK_EX", wait)
        yield
    finally:
        _flock(descriptor, "LOCK_UN")
        os.close(descriptor)


def _flock(descriptor: int, operation: str, wait: bool = True) -> None:
    import fcntl  # Windows has none, and must still import this module for local paths.

    fcntl.flock(descriptor, getattr(fcntl, operation) | (0 if wait else fcntl.LOCK_NB))
