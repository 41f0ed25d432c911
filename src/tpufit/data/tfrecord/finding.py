"""Find TFRecord files, and tell their splits from their names."""

import glob
import itertools
import re
from pathlib import Path

from tpufit.data.tfrecord.description import Shard
from tpufit.data.tfrecord.framing import starts_with_a_record
from tpufit.features.listing import NAMED_AS_TFRECORD

_NAMED_AS_SHARD = re.compile(r"\d+-of-\d+(\.gz)?$")
_SPLIT_WORDS = {
    "": ("train", "training"),
    "validation": ("val", "valid", "validation", "eval", "dev"),
    "test": ("test", "testing"),
}
_FOLDERS_DEEP = 3


def find_tfrecords(path: Path) -> list[Path]:
    """The TFRecord files that `path` names: one file, a pattern with `*`, or a folder."""
    if path.is_file():
        return [path] if NAMED_AS_TFRECORD.search(path.name) or starts_with_a_record(path) else []
    if not path.exists():
        matches = sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207 - may be absolute
        return [file for match in matches if match.exists() for file in find_tfrecords(match)]
    levels = (path.glob("/".join("*" * depth)) for depth in range(1, _FOLDERS_DEEP + 1))
    return sorted(
        file
        for file in itertools.chain.from_iterable(levels)
        if _is_among_others(file)
        and not any(p.startswith(".") for p in file.relative_to(path).parts)
    )


def _is_among_others(file: Path) -> bool:
    if NAMED_AS_TFRECORD.search(file.name):
        return file.is_file()
    return bool(_NAMED_AS_SHARD.search(file.name)) and starts_with_a_record(file)


def assign_splits(path: Path, files: list[Path]) -> list[Shard]:
    """The training files first. Without any, all the files are one dataset."""
    names = [str(file.relative_to(path)) if path.is_dir() else file.name for file in files]
    shards = [Shard(file, _split_of(name)) for file, name in zip(files, names, strict=True)]
    if all(shard.split for shard in shards):
        return [Shard(file, "") for file in files]
    return sorted(shards, key=lambda shard: list(_SPLIT_WORDS).index(shard.split))


def _split_of(name: str) -> str:
    """The word nearest the end decides, as in `train_data/val00.tfrec`."""
    for word in reversed(re.findall(r"[a-z]+", name.lower())):
        for split, words in _SPLIT_WORDS.items():
            if word in words:
                return split
    return ""
