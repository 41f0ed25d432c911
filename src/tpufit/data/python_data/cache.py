"""`Job(cache=...)`: pack a Python source once, and recognise the pack the next time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from tpufit.console import say
from tpufit.data.dataset import Dataset
from tpufit.data.python_data.base import PythonSource
from tpufit.data.python_data.sampling import repeats
from tpufit.data.python_data.storing import signature, store
from tpufit.data.source import Source
from tpufit.data.store import MANIFEST_FILE
from tpufit.errors import TpufitError
from tpufit.files import read_manifest, write_json

CACHE_VERSION = 1


def cached(source: Source, folder: Path) -> Source:
    """The pack of `source` in `folder`, made if need be. Other kinds of source are fast already."""
    if not isinstance(source, PythonSource):
        return source
    # A finished cache takes no lock, as it may be read-only.
    is_finished = (folder / MANIFEST_FILE).exists()
    with contextlib.nullcontext() if is_finished else _turn_to_fill(folder):
        dataset = _read_or_fill(source, folder)
    dataset.batch_size = source.batch_size
    return dataset


def _read_or_fill(source: PythonSource, folder: Path) -> Dataset:
    note = folder.with_name(f"{folder.name}.json")
    seen = signature(source)
    if (folder / MANIFEST_FILE).exists():
        fix = f"Delete {folder}, or choose another folder as the cache."
        _require_same(source, folder, read_manifest(note, "cache", CACHE_VERSION, fix), seen)
        say(f"Reading the cache in {folder}. Delete it when the data changes.")
        return Dataset(folder)
    sample = source.profile.sample
    if sample.is_random or not repeats(source.reader, sample.items[:1]):
        seen["first item"] = None
        say(
            f"Something in {source.reader.name} is random, and the cache keeps one draw. A "
            "shuffle does no harm, but augmentation is frozen: pass it as Job(augment=...)."
        )
    # First, so that no kill leaves a pack that cannot be recognised.
    with _explaining_write_errors(folder):
        write_json(note, {"format": "tpufit-cache", "version": CACHE_VERSION} | seen)
    return store(source, folder)


@contextlib.contextmanager
def _turn_to_fill(folder: Path) -> Iterator[None]:
    """Hosts and other jobs may share a cache: one fills it, and the others then find it full."""
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
    with _explaining_write_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            say(f"Waiting for another process to fill the cache in {folder}.")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TpufitError(
            "file-error",
            f"The cache {folder.parent} cannot be written: {error}.",
            "Choose a folder that you can write to.",
        ) from error


def _require_same(
    source: PythonSource, folder: Path, stored: dict[str, Any], seen: dict[str, Any]
) -> None:
    changed = [key for key, value in seen.items() if stored.get(key) not in (None, value)]
    if changed:
        raise TpufitError(
            "stale-cache",
            f"{folder} was made from other data: the {' and '.join(changed)} of "
            f"{source.reader.name} changed.",
            f'Delete {folder} to cache the new data, or pass "{folder}" itself to use the old.',
        )
