"""Find the file that an id in a table means, after whatever a spreadsheet did to it."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tpufit.data.discovery.plan import split_named
from tpufit.features.listing import suffix_of, without_suffix

Parts = tuple[str, ...]

_WHOLE_NUMBER = re.compile(r"'?0*(\d+?)(?:[.,]0+)?")


class Target(NamedTuple):
    """A file or a folder that an id can name, and the examples that its label then goes to."""

    parts: Parts
    split: str
    examples: list[int]


class Match(NamedTuple):
    """The targets that fit an id equally well. Of two ids for one file, the closer counts."""

    targets: list[Target]
    closeness: tuple[bool, ...]


@functools.lru_cache(maxsize=1 << 12)
def loose(name: str) -> str:
    """A name without what gets lost: extension, case, leading zeros."""
    stem = unicodedata.normalize("NFC", without_suffix(name)).casefold().strip()
    if stem.isdecimal():
        return stem.lstrip("0") or "0"
    number = _WHOLE_NUMBER.fullmatch(stem)
    return number[1] if number else stem


def id_parts(identifier: str) -> Parts:
    parts = unicodedata.normalize("NFC", identifier).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".")) or ("",)


class NameIndex:
    def __init__(self, targets: Iterable[Target]) -> None:
        self._by_name: defaultdict[Parts, list[Target]] = defaultdict(list)
        self._folders: set[str] = set()
        for target in targets:
            ending = tuple(map(loose, target.parts[-2:]))
            for key in {ending, ending[-1:]}:
                self._by_name[key].append(target)
            self._folders.update(ending[:-1])

    @classmethod
    def of_examples(cls, paths: Sequence[Parts], splits: Sequence[str]) -> "NameIndex":
        return cls(Target(parts, splits[index], [index]) for index, parts in enumerate(paths))

    @classmethod
    def of_folders(cls, paths: Sequence[Parts], splits: Sequence[str]) -> "NameIndex":
        folders: dict[Parts, Target] = {}
        for index, parts in enumerate(paths):
            for depth in range(1, len(parts)):
                empty = Target(parts[:depth], splits[index], [])
                folders.setdefault(parts[:depth], empty).examples.append(index)
        return cls(folders.values())

    def count_known(self, identifiers: Iterable[str]) -> int:
        """How many different ids name something."""
        keys = {tuple(map(loose, id_parts(identifier)[-2:])) for identifier in set(identifiers)}
        found = (self._by_name.get(key) or self._by_name.get(key[-1:], ()) for key in keys)
        return sum(bool(targets) for targets in found)

    def match(self, identifier: str, splits: Sequence[str]) -> Match:
        """What `identifier` names within `splits`, of which the earlier are preferred."""
        parts = id_parts(identifier)
        key = tuple(map(loose, parts[-2:]))
        candidates = self._by_name.get(key, [])
        # A table may remember a folder that has since been renamed, but `test/1.jpg` is not
        # `train/1.jpg`.
        if not candidates and len(key) == 2 and key[0] not in self._folders:
            implied = split_named(parts[-2])
            has_splits = any(map(split_named, self._folders)) if implied else False
            named = self._by_name.get(key[-1:], [])
            candidates = [each for each in named if not has_splits or each.split == implied]
        scored = [
            ((_shared_folders(parts, t), -splits.index(t.split), _closeness(parts, t)), t)
            for t in candidates
            if t.split in splits
        ]
        if not scored:
            return Match([], ())
        best = max(score for score, _ in scored)
        return Match([target for score, target in scored if score == best], best[2])


def _shared_folders(parts: Parts, target: Target) -> int:
    pairs = zip(reversed(parts[:-1]), reversed(target.parts[:-1]), strict=False)
    return sum(loose(ours) == loose(theirs) for ours, theirs in pairs)


def _closeness(parts: Parts, target: Target) -> tuple[bool, ...]:
    name, file = parts[-1], unicodedata.normalize("NFC", target.parts[-1])
    stem, file_stem = without_suffix(name), without_suffix(file)
    return (
        stem.casefold() == file_stem.casefold(),
        stem == file_stem,
        stem == name or suffix_of(name) == suffix_of(file),
        parts[-2:-1] in ((), target.parts[-2:-1]),
    )
