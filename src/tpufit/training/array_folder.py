"""Named arrays in Orbax's steps. A step appears whole or not at all, and is verified when read."""

import contextlib
import errno
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import xxhash

from tpufit.errors import TpufitError
from tpufit.files import full_disk_behind
from tpufit.models.interface import put, to_host, total_bytes, without_padding
from tpufit.runs.record import DAMAGED_FOLDER
from tpufit.storage import mirrors
from tpufit.storage.bucket_path import BucketPath
from tpufit.training.hosts import from_every_host, is_first_host
from tpufit.training.survey import Survey, survey, survey_bytes

_Result = TypeVar("_Result")

_ITEMS = ("weights", "training")
# Orbax spends over a kilobyte and a millisecond on each array, and an adapter has many small ones.
JOINED_BELOW = 1 << 14
_JOINED = "joined"
_SECONDS_BEFORE_RETRIES = (0.1, 0.5)
# These say that the storage is unwell, and nothing of what it holds.
_PASSING_ERRORS = (
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.EMFILE,
    errno.ENFILE,
    errno.EBUSY,
)


class Entry(NamedTuple):
    """An array to save or, where it has only a shape and a dtype, to read.

    Attributes:
        shape: Without the padding that its shards may have, which is never stored.
    """

    array: Any
    shape: tuple[int, ...]

    @property
    def is_padded(self) -> bool:
        return tuple(self.array.shape) != self.shape

    def on_host(self) -> np.ndarray:
        return np.ascontiguousarray(without_padding(to_host(self.array), self.shape))


# By "ITEM/KEY".
Entries = Mapping[str, Entry]


def surveyed(entries: Entries) -> dict[str, Survey]:
    placed = {name: array for name, (array, _) in entries.items() if isinstance(array, jax.Array)}
    found = dict(zip(placed, survey([*placed.values()]), strict=True))
    return {name: found.get(name) or survey_bytes(array) for name, (array, _) in entries.items()}


class ArrayFolder:
    """With `kept` of None, it is only read.

    Attributes:
        has_failed: Whether something could not be written.
    """

    def __init__(self, folder: Path, kept: int | None) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=kept, create=kept is not None, cleanup_tmp_directories=kept is not None
        )
        # Sharing a copied array's writing among the devices takes a compile for each slice of it.
        registry = ocp.type_handlers.create_type_handler_registry(
            (jax.Array, ocp.type_handlers.ArrayHandler(use_replica_parallel=False)),
            (np.ndarray, ocp.type_handlers.NumpyHandler()),
        )
        handlers: dict[str, Any] = {"notes": ocp.JsonCheckpointHandler()}
        handlers |= {i: ocp.PyTreeCheckpointHandler(type_handler_registry=registry) for i in _ITEMS}
        self.path, self._is_written, self.has_failed = folder, kept is not None, False
        with self.writing() if self._is_written else contextlib.nullcontext():
            self._manager = ocp.CheckpointManager(
                mirrors.address(folder.resolve()), options=options, item_handlers=handlers
            )
            # Newer Orbax deletes unfinished steps on a thread that outlives `close`. It would meet
            # the deleting, or the first save, of whoever opens this folder next.
            getattr(self._manager, "_maybe_await_cleanup_tmp_directory", lambda: None)()

    def __enter__(self) -> Self:
        self._stack = contextlib.ExitStack()
        if self._is_written:
            self._stack.enter_context(_without_orbax_tracebacks(self))
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        # A failed save must not hide the error that is already on its way.
        with self._stack, contextlib.suppress(*[TpufitError] * bool(error_type)), self.writing():
            self._manager.close()

    def steps(self) -> list[int]:
        """The newest first, with one that is still being written."""
        return sorted(self._manager.all_steps(), reverse=True)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def is_writing(self) -> bool:
        return bool(self._manager.is_saving_in_progress())

    def wait(self) -> None:
        with self.writing():
            self._manager.wait_until_finished()

    def write(self, step: int, entries: Entries, found: Mapping[str, Survey], notes: Any) -> str:
        """Copy to the host and return a digest; the files are written in the background.

        Arrays with fewer elements than the note "joined_below" are stored end to end, as one.
        """
        text = json.dumps(
            notes
            | {
                "checksums": {name: found[name].checksum for name in entries},
                "hashes": [found[name].hash for name in entries],
                "bfloat16": [n for n, (array, _) in entries.items() if array.dtype == jnp.bfloat16],
            }
        )
        arrays = {name: e.on_host() if e.is_padded else e.array for name, e in entries.items()}
        for key, names in _joined(entries, notes).items():
            parts = [_whole(arrays.pop(name)).reshape(-1).view(np.uint8) for name in names]
            arrays[key] = np.concatenate(parts)
        requests: dict[str, Any] = {n: ocp.args.PyTreeSave(a) for n, a in _by_item(arrays).items()}
        requests["notes"] = ocp.args.JsonSave({"json": text, "xxh3": _digest(text)})
        mirrors.require_held(self.path)
        with self.writing():
            if step in self._manager.all_steps():
                self._manager.delete(step)
            self._manager.save(step, args=ocp.args.Composite(**requests), force=True)
        return _digest(text)

    def read_notes(self, step: int) -> dict[str, Any]:
        """With the digest that `write` gave, as "xxh3"."""

        def read() -> dict[str, Any]:
            stored = self._read(step, "notes", ocp.args.JsonRestore())
            text = str(stored.get("json")) if isinstance(stored, dict) else None
            if text is None or _digest(text) != stored.get("xxh3"):
                raise self.damaged(step, "its notes do not match their checksum")
            return dict(json.loads(text), xxh3=stored["xxh3"])

        return self._patiently(step, read)

    def read_arrays(self, step: int, wanted: Entries, notes: Mapping[str, Any]) -> dict[str, Any]:
        """Straight into the shards of `wanted`, which must name all that an item of it holds."""
        hashes = dict(zip(notes["checksums"], notes.get("hashes", ()), strict=False))
        requests = {name: _request(name, entry, notes) for name, entry in wanted.items()}
        in_order = {name: wanted[name] for name in notes["checksums"] if name in wanted}
        joined = {
            key: {name: requests.pop(name) for name in names}
            for key, names in _joined(in_order, notes).items()
        }
        for key, parts in joined.items():
            requests[key] = np.empty(total_bytes(parts), np.uint8)

        def read() -> dict[str, Any]:
            arrays: dict[str, Any] = {}
            for item, own in _by_item(requests).items():
                arguments = ocp.checkpoint_utils.construct_restore_args(own)
                stored = self._read(step, item, ocp.args.PyTreeRestore(own, arguments))
                arrays |= {f"{item}/{key}": array for key, array in stored.items()}
            return arrays

        def verified() -> dict[str, Any]:
            arrays = self._on_every_host(step, read)
            for key, parts in joined.items():
                if len(arrays[key]) != len(requests[key]):
                    raise self.damaged(step, f"the array {key} has the wrong length")
                arrays |= _taken_apart(arrays.pop(key), parts)
            for name, (like, _) in wanted.items():
                if isinstance(arrays[name], np.ndarray) and not isinstance(like, np.ndarray):
                    arrays[name] = put(arrays[name], like.sharding)
            for name, found in surveyed({n: Entry(a, a.shape) for n, a in arrays.items()}).items():
                noted = notes["checksums"].get(name), hashes.get(name, found.hash)
                if (found.checksum, found.hash) != noted:
                    raise self.damaged(step, f"the array {name} does not match its checksum")
            return arrays

        arrays = self._patiently(step, verified)
        # A frozen weight's dtype follows the precision, which may change when a run moves.
        return {name: arrays.pop(name).astype(e.array.dtype) for name, e in wanted.items()}

    def set_aside(self, step: int) -> str:
        """Move a step out of the way of the one that will take its number, and tell where to."""
        source = self.path / str(step)
        target = self.path.with_name(DAMAGED_FOLDER) / f"{step}-{time.strftime('%Y%m%d-%H%M%S')}"
        from_every_host(0)
        with self.writing():
            if is_first_host() and (url := BucketPath.of(mirrors.address(source))):
                aside = url.parent.parent / DAMAGED_FOLDER / target.name
                for name in url.objects():
                    (url / name).copy_to(aside / name)
            elif is_first_host():
                target.parent.mkdir(exist_ok=True)
                source.rename(target)
            from_every_host(0)
            if mirrors.is_mirror(source):
                self._manager.delete(step)
            self._manager.reload()
        return mirrors.address(target)

    def damaged(self, step: int, reason: str) -> TpufitError:
        return TpufitError(
            "damaged-run",
            f"The checkpoint {self.path}/{step} is damaged: {reason}.",
            "Nothing was changed. Restore it from a copy, or train into a new folder.",
        )

    def _patiently(self, step: int, read: Callable[[], _Result]) -> _Result:
        for pause in _SECONDS_BEFORE_RETRIES:
            try:
                return self._on_every_host(step, read)
            except TpufitError as error:
                if error.code not in ("damaged-run", "read-failed"):
                    raise
            time.sleep(pause)
        return self._on_every_host(step, read)

    def _on_every_host(self, step: int, read: Callable[[], _Result]) -> _Result:
        """All hosts get a result, or all fail in the same way."""
        failures = [None, self.damaged(step, "another host could not read it")]
        failures.append(self._unreadable(step, "it failed on another host"))
        codes, own = [failure and failure.code for failure in failures], 0
        try:
            result = read()
        except TpufitError as error:
            if error.code not in codes:
                raise
            failures[own := codes.index(error.code)] = error
        if failure := failures[max(from_every_host(own))]:
            raise failure
        return result

    def _read(self, step: int, item: str, request: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**{item: request}))[item]
        except (jax.errors.JaxRuntimeError, MemoryError, PermissionError):
            raise  # These say nothing about the checkpoint.
        except Exception as error:  # Orbax and TensorStore report damage in many types.
            mirrors.blame_bucket(self.path, error, "read")
            explain = self._unreadable if _may_pass(error) else self.damaged
            raise explain(step, _first_line(error)) from error

    def _unreadable(self, step: int, reason: str) -> TpufitError:
        return TpufitError(
            "read-failed",
            f"The checkpoint {self.path}/{step} could not be read, in "
            f"{len(_SECONDS_BEFORE_RETRIES) + 1} tries: {reason}.",
            "Nothing was changed. Check the disk and run the same command again. To go on from "
            "the checkpoint before it, move that folder out of the run.",
        )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A bucket's clients have error types of their own.
            self.has_failed = True
            if isinstance(error, TpufitError):
                raise
            mirrors.blame_bucket(self.path, error, "write")
            is_full = full_disk_behind(error) is not None
            if isinstance(error, PermissionError) or not (
                is_full or isinstance(error, OSError | ValueError)
            ):
                raise
            raise TpufitError(
                "disk-full" if is_full else "save-failed",
                f"A checkpoint could not be written to {self.path}: "
                + ("the disk is full." if is_full else _first_line(error)),
                "Earlier checkpoints are intact. Make room there and run the same command again.",
            ) from error


def _request(name: str, entry: Entry, notes: Mapping[str, Any]) -> Any:
    """In the dtype that it was stored in, since that is what its hash is of."""
    dtype = entry.array.dtype
    if name in notes.get("bfloat16", ()):
        dtype = jnp.bfloat16
    elif "bfloat16" in notes and dtype == jnp.bfloat16:
        dtype = jnp.float32
    if entry.is_padded or isinstance(entry.array, np.ndarray):
        return np.empty(entry.shape, dtype)
    return jax.ShapeDtypeStruct(entry.shape, dtype, sharding=entry.array.sharding)


def _joined(entries: Entries, notes: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each item, the name of its joined array and those of the parts."""
    limit = notes.get("joined_below", 0)
    small = _by_item({name: name for name, e in entries.items() if math.prod(e.shape) < limit})
    return {f"{item}/{_JOINED}": [*names.values()] for item, names in small.items()}


def _taken_apart(content: np.ndarray, parts: Mapping[str, Any]) -> dict[str, np.ndarray]:
    pieces = np.split(content, np.cumsum([*map(total_bytes, parts.values())])[:-1])
    return {
        name: piece.copy().view(like.dtype).reshape(like.shape)
        for (name, like), piece in zip(parts.items(), pieces, strict=True)
    }


def _whole(array: Any) -> np.ndarray:
    return np.ascontiguousarray(to_host(array) if isinstance(array, jax.Array) else array)


def _by_item(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    items: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        item, key = name.split("/")
        items.setdefault(item, {})[key] = array
    return items


def _may_pass(error: BaseException | None) -> bool:
    """TensorStore passes on only the system's words."""
    while error is not None:
        if isinstance(error, TimeoutError | ConnectionError) or any(
            getattr(error, "errno", None) == code or os.strerror(code) in str(error)
            for code in _PASSING_ERRORS
        ):
            return True
        error = error.__cause__
    return False


@contextlib.contextmanager
def _without_orbax_tracebacks(folder: ArrayFolder) -> Iterator[None]:
    """Each of its threads prints a failed write, which then comes back to us as an exception."""
    logger, thread_hook, hook = logging.getLogger("absl"), threading.excepthook, sys.unraisablehook

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or "orbax" not in Path(record.pathname).parts

    def of_thread(failure: threading.ExceptHookArgs) -> None:
        if not type(failure.thread).__module__.startswith("orbax."):
            thread_hook(failure)

    def of_callback(failure: Any) -> None:
        """TensorStore's other writes report to the event loop that the failed one has ended."""
        frames = failure.exc_traceback
        if frames is None or frames.tb_frame.f_code.co_name != "call_soon_threadsafe":
            hook(failure)

    logger.addFilter(is_shown)
    threading.excepthook, sys.unraisablehook = of_thread, of_callback
    try:
        yield
    finally:
        logger.removeFilter(is_shown)
        threading.excepthook = thread_hook
        # After a failure, those writes may still be running.
        if sys.unraisablehook is of_callback and not folder.has_failed:
            sys.unraisablehook = hook


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
