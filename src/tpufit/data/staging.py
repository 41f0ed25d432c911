"""The hidden folder in which a dataset grows, and the step that makes it visible."""

import contextlib
import os
import shutil
from pathlib import Path

import filelock

from tpufit.data.manifest import MANIFEST_FILE, SHARD_NAME, SPLIT_NAME, Manifest
from tpufit.errors import TpufitError
from tpufit.files import write_json

_INSIDE_NAME = ".packing"


def staging_folders(out: Path) -> tuple[Path, Path]:
    """Beside `out`, and inside it for when its parent is read-only or on another disk."""
    out = out.resolve()
    return out.parent / f".{out.name}.packing", out / _INSIDE_NAME


def holds_dataset(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() and not _holds_foreign_manifest(folder)


def check_target(out: Path, overwrite: bool) -> None:
    if holds_dataset(out):
        if overwrite:
            return
        seen, fix = "a packed dataset", "Choose another folder, or pass --overwrite."
    elif out.exists() and not _holds_only_shards(out):
        seen, fix = "files that are not a packed dataset", "Choose a new or an empty folder."
    else:
        return
    raise TpufitError("output-exists", f"{out} already holds {seen}.", fix)


class Staging:
    """Holds the right to write the dataset `out`, whose files collect in `content`."""

    def __init__(self, out: Path, overwrite: bool) -> None:
        self._out = out.resolve()
        check_target(out, overwrite)
        beside, inside = staging_folders(out)
        parent = self._out.parent
        is_apart = self._out.exists() and (
            os.path.ismount(self._out) or not os.access(parent, os.W_OK)
        )
        self.folder = inside if is_apart else beside
        self.content = self.folder / "content"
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

    def publish(self, manifest: Manifest) -> None:
        """Replace whatever dataset `out` holds, so that it is a whole one at every moment.

        Shards are named by their content, so the new ones can lie beside the old until one
        rename of the manifest, which describes the splits too, switches over.
        """
        parts = {"": manifest, **manifest["splits"]}
        files = {Path(name, s["file"]) for name, part in parts.items() for s in part["shards"]}
        for file in files:
            with (self.content / file).open("rb+") as shard:
                os.fsync(shard.fileno())
        for file in files:
            (self._out / file).parent.mkdir(parents=True, exist_ok=True)
            (self.content / file).replace(self._out / file)
        for name, part in parts.items():
            write_json(self._out / name / MANIFEST_FILE, part)

    def remove_replaced(self, manifest: Manifest, old_splits: list[str]) -> None:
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
    with (folder / MANIFEST_FILE).open("rb") as file:
        is_ours = b"tpufit-dataset" in file.read(4096)
    return not is_ours and not any(SHARD_NAME.fullmatch(path.name) for path in folder.iterdir())


def _holds_only_shards(folder: Path) -> bool:
    """Whether `folder` is empty but for what a kill during `publish` leaves."""
    return folder.is_dir() and all(
        SHARD_NAME.fullmatch(path.name)
        or path.name in (_INSIDE_NAME, f".{MANIFEST_FILE}.partial", "lost+found")
        or (path.is_dir() and _holds_only_shards(path))
        for path in folder.iterdir()
    )
