"""Where the files of a packed dataset are: on a disk or in a bucket."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpufit.data.bucket_shards import BucketShard
from tpufit.data.manifest import MANIFEST_FILE, Manifest
from tpufit.data.shard_files import ShardFile
from tpufit.files import PathLike
from tpufit.storage.bucket_path import BucketPath
from tpufit.storage.folders import current_version, local_copy, require_manifest

Locate = Callable[[str], Path | BucketPath]


def locator(path: PathLike) -> Locate:
    """A function from a name in the dataset, such as `validation/part-...`, to its file."""
    if (url := BucketPath.of(path)) is None:
        return Path(path).absolute().joinpath
    folder, objects = current_version(url, MANIFEST_FILE)
    require_manifest(url, objects, MANIFEST_FILE)
    return lambda name: folder / name


def is_local(path: PathLike) -> bool:
    """Whether looking at a file is free, so that all can be looked at when the dataset opens."""
    return BucketPath.of(path) is None


def on_disk(file: Path | BucketPath) -> Path:
    return file if isinstance(file, Path) else local_copy(str(file))


def open_shard(
    entry: Manifest, block_bytes: int, file: Path | BucketPath, open_file: Callable[[Path], Any]
) -> ShardFile:
    if isinstance(file, BucketPath):
        return BucketShard(entry, block_bytes, file, open_file)
    return ShardFile(entry, block_bytes, lambda: file, open_file)
