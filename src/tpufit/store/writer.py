"""Write a packed dataset: in bounded memory, able to continue after a kill, visible only whole."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from tpufit.console import format_bytes, say
from tpufit.errors import TpufitError, option
from tpufit.features.spec import FeatureSpec
from tpufit.files import PathLike, explaining_os_errors, read_manifest, write_json
from tpufit.outputs import in_the_way, is_manifest, is_staged_inside, is_unseen, keep_aside
from tpufit.store.encoded_images import EncodedImage
from tpufit.store.manifest import (
    MANIFEST_FILE,
    SHARD_NAME,
    SPLIT_NAME,
    Manifest,
    Skipped,
    read_dataset_manifest,
    read_sealed,
    sealed,
)
from tpufit.store.shard_writing import PartWriter

SHARD_BYTES = 256 << 20
REPORT_FILE = "pack-report.json"
# In the hidden folder where work collects.
JOURNAL, PIECES = Path("content", "journal.json"), "pieces"

_INSIDE_NAME = ".packing"
_LEAST_SECONDS_BETWEEN_SAVES = 1.0
_SHARE_OF_TIME_FOR_SAVES = 0.05
# Files differ in size, so it takes some of them to foresee the total.
_EXAMPLES_TO_JUDGE_FILES_BY = 32


class DatasetWriter:
    """Takes examples and turns them into the dataset `out` when `finish` is called.

    Example:
        with DatasetWriter("packed", key=digest_of_source, expected=len(items)) as writer:
            for position in range(writer.cursor or 0, len(items)):
                writer.add({"x": load(items[position])}, id=items[position].stem)
                writer.checkpoint(position + 1)
            writer.finish()

    Args:
        key: Names the source and the options. Work that was cut short under the same key is
            continued, and gives the same bytes as if it had not been.
        expected: About how many examples will come, by which the disk space is checked early.
        ragged: Whether the arrays of a column may differ in shape. Encoded images always may.
        digests: Whether the fingerprint is of the rows, and so equal to that of a pack in pieces.

    Attributes:
        cursor: What was given to the last `checkpoint` that survived, or None on a fresh start.
    """

    def __init__(
        self,
        out: PathLike,
        *,
        key: str | None = None,
        expected: int | None = None,
        overwrite: bool = False,
        ragged: bool = False,
        digests: bool = False,
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        self._out, self._key, self._expected = Path(out), key, expected
        self._ragged, self._shard_bytes, self._digests = ragged, shard_bytes, digests
        self.cursor: Any = None
        self.skipped: list[Skipped] = []
        self._parts: dict[str, PartWriter] = {}
        self._is_resumable = False
        self._shards_at_space_check: int | None = None
        self._next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES
        with self._disk_errors():
            self._staging = Staging(self._out, overwrite)
            self._journal = self._staging.journal
            try:
                self._resume_or_start()
            except BaseException:
                self._staging.close(keep=self._journal.exists())
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._staging.close(keep=self._is_resumable)

    def __len__(self) -> int:
        """The examples stored so far, over all the splits."""
        return sum(part.rows for part in self._parts.values())

    def add(self, example: Mapping[str, Any], id: str | None = None) -> None:
        """Store one example: an array, a number or an `EncodedImage` for each column."""
        self.add_rows(as_chunk(example), None if id is None else [id])

    def add_rows(self, chunk: Mapping[str, Any], ids: Sequence[str] | None = None) -> None:
        """Store a copy of some rows of each column: an array or a list of `EncodedImage`."""
        with self._disk_errors():
            for _ in self._current.add(chunk, ids):
                self._check_space()

    def skip(self, name: str, reason: str) -> None:
        self.skipped.append(Skipped(name, reason))

    def begin_split(self, name: str) -> None:
        """Send the following examples to the dataset `out/name`."""
        if name == self._current.name:
            return
        if name in self._parts or not SPLIT_NAME.fullmatch(name):
            raise TpufitError(
                "bad-argument",
                f"A split is named {name!r}.",
                "Use each name once, made of letters, digits, _ and -.",
            )
        with self._disk_errors():
            self._current.end_shard()
            self._start_part(name)

    def checkpoint(self, cursor: Any) -> None:
        """Offer to save the work so far, with the JSON `cursor` that says where to go on."""
        started = time.monotonic()
        if self._key is None or started < self._next_save:
            return
        with self._disk_errors():
            parts = {name: part.snapshot() for name, part in self._parts.items()}
            journal = {"key": self._key, "cursor": cursor, "skipped": self.skipped}
            write_json(self._journal, sealed(journal | {"parts": list(parts.items())}))
            self._is_resumable = True
            self._drop_unlisted_files()
        pause = (time.monotonic() - started) / _SHARE_OF_TIME_FOR_SAVES
        self._next_save = started + max(pause, _LEAST_SECONDS_BETWEEN_SAVES)

    def finish(
        self,
        *,
        features: FeatureSpec | None = None,
        classes: Sequence[str] | None = None,
        report: Mapping[str, Any] | None = None,
    ) -> None:
        """Make the dataset visible. `report` is kept beside it, for people to read."""
        with self._disk_errors():
            self._current.end_shard()
            manifest = manifest_of(self._out, self._parts, self.skipped, features, classes)
            self._staging.replace_dataset(manifest, report, self._staging.content)
            self._is_resumable = False

    @property
    def _current(self) -> PartWriter:
        return next(reversed(self._parts.values()))

    def _start_part(self, name: str) -> PartWriter:
        folder = self._staging.content / name
        self._parts[name] = PartWriter(
            name, folder, self._ragged, self._shard_bytes, digests=self._digests
        )
        return self._parts[name]

    def _resume_or_start(self) -> None:
        try:
            journal = read_sealed(self._journal)
            if self._key is not None and journal["key"] == self._key:
                for name, state in journal["parts"]:
                    self._start_part(name).restore(state)
                self.cursor, self._is_resumable = journal["cursor"], True
                self.skipped = [Skipped(*pair) for pair in journal["skipped"]]
                say(f"Continuing {self._out} after the {len(self):,} examples packed earlier.")
        except TpufitError:  # No earlier work, or work that a power cut has damaged.
            self._parts.clear()
        if not self._parts:
            self._start_part("")
        shutil.rmtree(self._staging.folder / PIECES, ignore_errors=True)
        self._drop_unlisted_files()

    def _drop_unlisted_files(self) -> None:
        listed = {path for part in self._parts.values() for path in part.files()}
        self._staging.keep_only(listed | {self._journal} if self._is_resumable else set())

    def _check_space(self) -> None:
        """Foresee the total size: as soon as it can be told, and again after each shard."""
        shards, done = sum(len(part.shards) for part in self._parts.values()), len(self)
        if shards == self._shards_at_space_check:
            return
        expected = max(self._expected or 0, done)
        if self._current.rows_differ and done < min(expected, _EXAMPLES_TO_JUDGE_FILES_BY):
            return
        self._shards_at_space_check = shards
        written = sum(shard["bytes"] for part in self._parts.values() for shard in part.shards)
        needed = (written + self._current.waiting_bytes) * expected // done - written
        free = shutil.disk_usage(self._staging.content).free
        if needed > free:
            raise TpufitError(
                "disk-full",
                f"{expected:,} examples need about {format_bytes(needed)} more, "
                f"but the disk of {self._out} has {format_bytes(free)} free.",
                self._if_full,
            )

    @property
    def _if_full(self) -> str:
        return (
            f"Nothing was written to {self._out}. Free some space and run the same command again, "
            f"choose another disk, or pass a smaller {option('size')}."
        )

    def _disk_errors(self) -> contextlib.AbstractContextManager[None]:
        return explaining_os_errors(self._out, if_full=self._if_full)


def as_chunk(example: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: [value] if isinstance(value, EncodedImage) else np.asarray(value)[None]
        for name, value in example.items()
    }


def manifest_of(
    out: Path,
    parts: Mapping[str, PartWriter],
    skipped: Sequence[Skipped],
    features: FeatureSpec | None,
    classes: Sequence[str] | None,
) -> Manifest:
    if not parts[""].rows:
        raise TpufitError(
            "no-examples",
            f"There is no example to store; {len(skipped):,} were skipped."
            + "".join(f"\n  {name}: {reason}" for name, reason in skipped[:5]),
            f"Nothing was written to {out}. Check the source.",
        )
    names = None if classes is None else [str(name) for name in classes]
    shared = {"features": features, "classes": names, "skipped": [], "splits": {}}
    described = {name: shared | part.describe() for name, part in parts.items() if part.rows}
    main = described.pop("") | {"skipped": skipped}
    return sealed(main | {"splits": {name: sealed(part) for name, part in described.items()}})


def check_target(out: Path, overwrite: bool) -> None:
    if holds_dataset(out):
        if overwrite:
            return
        seen, fix = (
            "a packed dataset",
            f"Choose another folder, or pass {option('overwrite', True)}.",
        )
    elif out.exists() and not _holds_only_shards(out):
        seen, fix = "files that are not a packed dataset", "Choose a new or an empty folder."
    else:
        return
    raise in_the_way(f"{out} already holds {seen}.", fix)


def holds_dataset(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() and not _holds_foreign_manifest(folder)


def staging_folders(out: Path) -> tuple[Path, Path]:
    """Beside `out`, and inside it for when its parent is read-only or on another disk."""
    out = out.resolve()
    return out.parent / f".{out.name}.packing", out / _INSIDE_NAME


class Staging:
    """Holds the right to write the dataset `out`, whose files collect in `content`."""

    def __init__(self, out: Path, overwrite: bool) -> None:
        self._out = out.resolve()
        check_target(out, overwrite)
        beside, inside = staging_folders(out)
        self.folder = inside if is_staged_inside(self._out) else beside
        self.journal = self.folder / JOURNAL
        self.content = self.journal.parent
        self.content.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.folder / "lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise TpufitError(
                "output-busy",
                f"Another process is packing into {out}.",
                "Wait for it to finish, or choose another folder.",
            ) from None

    def keep_only(self, files: set[Path]) -> None:
        for path in list(self.content.rglob("*")):
            if path.is_file() and path not in files:
                path.unlink()

    def replace_dataset(
        self, manifest: Manifest, report: Mapping[str, Any] | None, shards: Path
    ) -> None:
        """Make `out` the dataset that `manifest` describes, whose files lie in `shards`."""
        old_splits = self._old_splits()
        self._keep_changed_files()
        self._publish(manifest, shards)
        if report is None:
            (self._out / REPORT_FILE).unlink(missing_ok=True)
        else:
            write_json(self._out / REPORT_FILE, report)
        self._remove_replaced(manifest, old_splits)

    def _old_splits(self) -> list[str]:
        try:
            return list(read_dataset_manifest(self._out / MANIFEST_FILE, "")["splits"])
        except TpufitError:
            return []

    def _keep_changed_files(self) -> None:
        for name, kind in ((MANIFEST_FILE, "dataset"), (REPORT_FILE, "pack-report")):
            if (path := self._out / name).is_file():
                try:
                    read_manifest(path, kind, sys.maxsize, "")
                except TpufitError:
                    keep_aside(path)

    def _publish(self, manifest: Manifest, shards: Path) -> None:
        """Replace whatever dataset `out` holds, so that it is a whole one at every moment.

        Shards are named by their content, so the new ones can lie beside the old until one
        rename of the manifest, which describes the splits too, switches over.
        """
        parts = {"": manifest, **manifest["splits"]}
        files = {Path(name, s["file"]) for name, part in parts.items() for s in part["shards"]}
        for folder in (self._out / name for name in manifest["splits"]):
            if (folder / MANIFEST_FILE).is_file() and not holds_dataset(folder):
                raise in_the_way(f"{folder / MANIFEST_FILE} is another tool's.")
        for file in files:
            with (shards / file).open("rb+") as shard:
                os.fsync(shard.fileno())
        for file in files:
            (self._out / file).parent.mkdir(parents=True, exist_ok=True)
            (shards / file).replace(self._out / file)
        for name, part in parts.items():
            write_json(self._out / name / MANIFEST_FILE, part)

    def _remove_replaced(self, manifest: Manifest, old_splits: list[str]) -> None:
        """Delete the old dataset's files, and nothing else that lies among them."""
        parts = {"": manifest, **manifest["splits"]}
        for name in {*parts, *filter(SPLIT_NAME.fullmatch, old_splits)}:
            folder = self._out / name
            if name not in parts:
                (folder / MANIFEST_FILE).unlink(missing_ok=True)
            kept = {shard["file"] for shard in parts[name]["shards"]} if name in parts else set()
            for path in folder.glob("part-*.arrow"):
                if SHARD_NAME.fullmatch(path.name) and path.name not in kept:
                    path.unlink()
            with contextlib.suppress(OSError):
                folder.rmdir()

    def close(self, keep: bool) -> None:
        if not keep:
            shutil.rmtree(self.content, ignore_errors=True)
        self._lock.release()
        if not keep:
            shutil.rmtree(self.folder, ignore_errors=True)


def _holds_foreign_manifest(folder: Path) -> bool:
    """Other tools write a dataset.json too. A damaged one of ours still has shards beside it."""
    is_ours = is_manifest(folder / MANIFEST_FILE)
    return not is_ours and not any(SHARD_NAME.fullmatch(path.name) for path in folder.iterdir())


def _holds_only_shards(folder: Path) -> bool:
    """Whether `folder` is empty but for what a kill during `publish` leaves."""
    return folder.is_dir() and all(
        SHARD_NAME.fullmatch(path.name)
        or is_unseen(path)
        or (path.is_dir() and _holds_only_shards(path))
        for path in folder.iterdir()
    )
