"""NumPy files that stack many examples: an .npz with x_train and y_train, or such .npy files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tpufit.data.discovery.label_columns import group_column, label_columns, read_labels
from tpufit.data.discovery.label_tables import LabelTables
from tpufit.data.discovery.options import RawOptions
from tpufit.data.discovery.plan import SPLITS, TRAIN, Entry, Labelling, Plan, assemble, split_named
from tpufit.data.discovery.report import Report, counted, some_of
from tpufit.data.discovery.volume_survey import volume_spec
from tpufit.errors import TpufitError
from tpufit.features.array_files import (
    INPUT_WORDS,
    ArrayHeader,
    ArrayRow,
    open_stack,
    read_headers,
    words_of,
)
from tpufit.features.listing import without_suffix
from tpufit.features.spec import Example, image_spec, new_spec
from tpufit.features.tables import Table, read_table
from tpufit.features.text import id_column

_LABEL_WORDS = frozenset({"y", "label", "labels", "target", "targets"})
_GROUP_WORDS = frozenset({"group", "groups", "patient", "patients", "subject", "subjects"})
_ID_WORDS = frozenset({"id", "ids", "filenames"})


class Stack(NamedTuple):
    path: Path
    key: str | None
    header: ArrayHeader

    @property
    def name(self) -> str:
        return self.key or without_suffix(self.path.name)

    @property
    def role(self) -> str | None:
        words = set(words_of(self.name))
        roles = {"y": _LABEL_WORDS, "group": _GROUP_WORDS, "id": _ID_WORDS, "x": INPUT_WORDS}
        role = next((role for role, known in roles.items() if words & known), None)
        return role or {"arr_0": "x", "arr_1": "y"}.get(self.name)

    def cells(self) -> list[list[str]]:
        array = open_stack(self.path, self.key)
        return array.reshape(len(array), -1).astype(str).tolist()


def are_stacks(files: Sequence[Path]) -> bool:
    """Whether the NumPy files of a folder are inputs and labels, and not one example each."""
    names = [set(words_of(without_suffix(file.name))) for file in files[: 4 * len(SPLITS) + 1]]
    is_named = all(
        words & (INPUT_WORDS | _LABEL_WORDS | _GROUP_WORDS | _ID_WORDS) for words in names
    )
    has_labels = any(words & _LABEL_WORDS for words in names)
    return len({frozenset(words) for words in names}) == len(files) and is_named and has_labels


def plan_stacks(source: Path, files: Sequence[Path], options: RawOptions, report: Report) -> Plan:
    stacks = [Stack(f, key, header) for f in files for key, header in read_headers(f).items()]
    splits = _by_split(source, [stack for stack in stacks if stack.header.shape], report)
    inputs = next(iter(splits.values()))["x"].header
    kind = _kind(inputs, options)
    options = options.for_kind(kind)
    if options.labels and options.labels.suffix == ".npy":
        splits[TRAIN]["y"] = Stack(options.labels, None, read_headers(options.labels)[None])
    entries: list[Entry] = []
    labelling = None
    for split, roles in splits.items():
        rows, found = _entries(split, roles, options)
        entries += rows
        labelling = labelling or found
    if options.labels and options.labels.suffix != ".npy":
        training = [entry for entry in entries if entry.split == TRAIN]
        labelling = _label_from_table(source, options.labels, training, options, report)
    noun = {"array": "row"}.get(kind, kind)
    report.found = (
        f"{counted(entries, noun)} of {inputs.dtype.name}{list(inputs.shape[1:])} in {source}"
    )
    if kind == "volume":
        spec = volume_spec(entries, None, options, report)
    else:
        spec = image_spec(options.size) if kind == "image" else new_spec(kind)
    return assemble(spec, entries, labelling, files, report)


def _by_split(source: Path, stacks: list[Stack], report: Report) -> dict[str, dict[str, Stack]]:
    splits: dict[str, dict[str, Stack]] = {}
    named = [split_named(stack.name) or TRAIN for stack in stacks]
    if len(set(named)) == 1:
        named = [TRAIN] * len(stacks)
    for split in SPLITS:
        members = [stack for stack, name in zip(stacks, named, strict=True) if name == split]
        inputs = [s for s in members if s.role == "x"] or [s for s in members if s.role is None]
        if len(inputs) == 1:
            splits[split] = {s.role: s for s in members if s.role} | {"x": inputs[0]}
    if TRAIN not in splits:
        shapes = [f"{stack.name} {list(stack.header.shape)}" for stack in stacks]
        raise TpufitError(
            "no-examples",
            f"It is not clear which array of {source} holds the examples: {shapes}.",
            "Name the arrays x and y, or x_train, y_train, x_val and so on.",
        )
    used = {stack.name for roles in splits.values() for stack in roles.values()}
    if unused := [stack.name for stack in stacks if stack.name not in used]:
        report.notes.append(f"Arrays that are not used: {some_of(unused)}.")
    return splits


def _kind(inputs: ArrayHeader, options: RawOptions) -> str:
    shape = inputs.shape[1:]
    is_picture = len(shape) == 2 or (len(shape) == 3 and shape[-1] in (1, 3))
    if options.kind in ("image", "volume"):
        return options.kind
    if options.kind:
        raise TpufitError(
            "bad-argument", f"NumPy files hold no {options.kind} files.", "Leave --kind out."
        )
    if is_picture:
        return "image" if inputs.dtype == "uint8" else "array"
    return "volume" if len(shape) in (3, 4) else "array"


def _entries(
    split: str, roles: dict[str, Stack], options: RawOptions
) -> tuple[list[Entry], Labelling | None]:
    x = roles["x"]
    count = x.header.shape[0]
    if count == 0 and split == TRAIN:
        raise TpufitError("no-examples", f"{x.name} in {x.path} has no rows.", "Check the file.")
    for role, stack in roles.items():
        shape = stack.header.shape
        if role != "x" and (shape[:1] != (count,) or len(shape) > 2):
            raise TpufitError(
                "bad-labels",
                f"{stack.name} has the shape {list(shape)}, and {x.name} has {count:,} examples.",
                "Give it one value or one row for each. For masks, use tpufit.pack((x, y), out).",
            )
    if count == 0:
        return [], None
    ids = [row[0] for row in roles["id"].cells()] if "id" in roles else map(str, range(count))
    entries = [
        Entry(Example(name, ArrayRow(x.path, x.key, row)), f"{x.name} {name}", split)
        for row, name in enumerate(ids)
    ]
    if "group" in roles and options.group != "none":
        for entry, cells in zip(entries, roles["group"].cells(), strict=True):
            entry.group = cells[0]
    if "y" not in roles:
        return entries, None
    y, rows = roles["y"], roles["y"].cells()
    names = ["label"] if len(rows[0]) == 1 else [str(column) for column in range(len(rows[0]))]
    table = Table(y.path, names, rows, list(range(1, count + 1)))
    labels = read_labels(table, range(len(names)), options.task)
    for entry, label in zip(entries, labels, strict=True):
        entry.label = label
    return entries, Labelling(y.name, names, options.task)


def _label_from_table(
    source: Path, path: Path, entries: list[Entry], options: RawOptions, report: Report
) -> Labelling | None:
    """By id if the table has the examples' ids or their row numbers; otherwise row for row."""
    for entry in entries:
        entry.label = None
    table = read_table(path, options.label_column or ())
    column = id_column(table, options.id_column)
    ids = set() if column is None else set(table.values(column))
    known = ids & {entry.example.id for entry in entries}
    if ids and known == ids:
        tables = LabelTables(source, entries, [(e.example.id,) for e in entries], options, report)
        return tables.apply([table])
    return _label_in_order(table, entries, options)


def _label_in_order(table: Table, entries: list[Entry], options: RawOptions) -> Labelling:
    ids, groups = id_column(table, options.id_column), group_column(table, options)
    columns = label_columns(table, [] if ids is None else [ids], options)
    if len(table.rows) != len(entries) or not columns:
        raise TpufitError(
            "bad-labels",
            f"{table.path} has {counted(table.rows, 'row')} of {table.header}, "
            f"and there are {counted(entries, 'example')}.",
            "Give it a label for each example, in order, or an id column that counts from 0.",
        )
    labels = read_labels(table, columns, options.task)
    for entry, row, label in zip(entries, table.rows, labels, strict=True):
        entry.label = label
        if ids is not None:
            entry.example = entry.example._replace(id=row[ids])
        if groups is not None:
            entry.group = row[groups]
    names = [table.header[column] for column in columns]
    return Labelling(f"{table.path.name}, row for row", names, options.task)
