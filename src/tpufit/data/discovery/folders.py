"""Examples that are files or folders: their splits, and labels from a table or from folders."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpufit.data.discovery.label_columns import FOLDER_GROUPS, NO_GROUPS
from tpufit.data.discovery.label_tables import LabelTables
from tpufit.data.discovery.matching import Parts
from tpufit.data.discovery.options import RawOptions
from tpufit.data.discovery.plan import TRAIN, Entry, Labelling, split_named
from tpufit.data.discovery.report import Report, counted, some_of
from tpufit.data.discovery.targets import Label
from tpufit.errors import TpufitError
from tpufit.features.array_files import words_of
from tpufit.features.listing import name_examples

LABELS_FROM_FOLDERS = Path("folders")
_MASKS = re.compile(r"(^|_)(masks|labels|annotations|segmentations)(Tr|Ts)?$", re.IGNORECASE)


def label_files(
    root: Path,
    paths: Sequence[Path],
    raws: Sequence[Any],
    other_files: Sequence[Path],
    options: RawOptions,
    report: Report,
) -> tuple[list[Entry], Labelling | None]:
    """An entry for each raw example. `other_files` are searched for a table of labels."""
    depth = len(root.parts)
    parts = [path.parts[depth:] or (root.resolve().name,) for path in paths]
    entries: list[Entry] = []
    relative: list[Parts] = []
    for split, members in _by_split(parts, report).items():
        examples = name_examples(root, [paths[i] for i in members], [raws[i] for i in members])
        for index, example in zip(members, examples, strict=True):
            entries.append(Entry(example, "/".join(parts[index]), split))
            relative.append(parts[index])
    folders = _class_folders(entries, relative)
    labelling = None
    if options.labels != LABELS_FROM_FOLDERS or options.labels.is_file():
        tables = LabelTables(root, entries, relative, options, report)
        if options.labels:
            labelling = tables.apply([tables.read(options.labels)])
        elif found := tables.find_among(other_files, has_class_folders=any(folders)):
            labelling = tables.apply(found)
    if labelling is None:
        _refuse_column_options(root, options)
    if labelling is None and any(folders):
        for entry, folder in zip(entries, folders, strict=True):
            entry.label = Label((folder,), entry.name) if folder else None
        labelling = Labelling("folder names", task=options.task or "classes")
        if masks := sorted(name for name in set(folders) if name and _MASKS.search(name)):
            report.notes.append(
                f"Warning: {some_of(masks)} is taken for a class. To train on masks, "
                "pass arrays or a Python dataset to tpufit.pack."
            )
    if options.group == FOLDER_GROUPS:
        for entry, each in zip(entries, relative, strict=True):
            entry.group = "/".join(each[:-1])
    return entries, labelling


def _by_split(paths: Sequence[Parts], report: Report) -> dict[str, list[int]]:
    depth = _shared_depth(paths)
    folders = {parts[depth] for parts in paths if len(parts) > depth + 1}
    splits = {folder: split_named(folder) for folder in folders}
    if not _are_splits(splits):
        return {TRAIN: list(range(len(paths)))}
    members: dict[str | None, list[int]] = {}
    for index, parts in enumerate(paths):
        split = splits[parts[depth]] if len(parts) > depth + 1 else None
        members.setdefault(split, []).append(index)
    if strays := members.get(None):
        names = sorted({paths[index][: depth + 1][-1] for index in strays})
        report.notes.append(
            f"Left out {counted(strays, 'example')} that lie in no split: {some_of(names)}."
        )
    return {split: indices for split, indices in members.items() if split}


def _are_splits(splits: dict[str, str | None]) -> bool:
    """There must be a folder for training and another: `train` alone is a class."""
    named = [folder for folder, split in splits.items() if split]
    if TRAIN not in splits.values() or len({splits[folder] for folder in named}) < 2:
        return False
    # Among many other folders, `bullet_train` and `test_tube` are classes too.
    rests = {tuple(word for word in words_of(name) if not split_named(word)) for name in named}
    return 2 * len(named) >= len(splits) or len(rests) < len(named)


def _class_folders(entries: Sequence[Entry], paths: Sequence[Parts]) -> list[str | None]:
    """The class of each example: the first folder in which the training examples differ."""
    training = [p for entry, p in zip(entries, paths, strict=True) if entry.split == TRAIN]
    depth = _shared_depth(training)
    classes = {parts[depth] for parts in training if len(parts) > depth + 1}
    if len(classes) < 2:
        return [None] * len(entries)
    folders = [parts[depth] if len(parts) > depth + 1 else None for parts in paths]
    for split in {entry.split for entry in entries} - {TRAIN}:
        members = [index for index, entry in enumerate(entries) if entry.split == split]
        own_depth = _shared_depth([paths[index] for index in members])
        # The split may be wrapped in more folders or fewer, and may hold just one class.
        levels = [
            level
            for level in (depth, own_depth, own_depth - 1)
            if any(len(paths[i]) > level + 1 and paths[i][level] in classes for i in members)
        ]
        for index in members:
            is_inside = levels and len(paths[index]) > levels[0] + 1
            folders[index] = paths[index][levels[0]] if is_inside else None
    return folders


def _shared_depth(paths: Sequence[Parts]) -> int:
    """How many levels hold just one folder. Loose files beside it do not count."""
    depth = 0
    while len({parts[depth] for parts in paths if len(parts) > depth + 1}) == 1:
        depth += 1
    return depth


def _refuse_column_options(root: Path, options: RawOptions) -> None:
    names_group = options.group not in (None, NO_GROUPS, FOLDER_GROUPS)
    if options.id_column or options.label_column or names_group:
        raise TpufitError(
            "bad-argument",
            f"A column is named, but no table in {root} labels its examples.",
            "Pass the table with --labels.",
        )
