"""Which columns of a table hold the labels, the groups and the splits."""

import re
from collections.abc import Collection, Sequence

from tpufit.data.discovery.options import RawOptions
from tpufit.data.discovery.plan import TRAIN, split_named
from tpufit.data.discovery.targets import Label, is_binary, missing_values
from tpufit.errors import TpufitError
from tpufit.features.column_names import GROUP_NAMES, ID_NAMES, LABEL_NAMES, SPLIT_NAMES, plain_name
from tpufit.features.tables import Table

NO_GROUPS, FOLDER_GROUPS = "none", "folder"
# These are labels whatever else the table holds.
_SURE_NAMES = ("label", "target", "labels")
_BOOKKEEPING = re.compile(r"|unnamed\d+|index|k?fold")


def label_columns(table: Table, taken: Collection[int], options: RawOptions) -> list[int]:
    """The label columns among those not `taken`; none if the table has nothing else."""
    if options.label_column:
        return [table.column(name) for name in options.label_column]
    others = {*taken, group_column(table, options), split_column(table), *table.find(ID_NAMES)}
    free = [
        column
        for column, name in enumerate(table.header)
        if column not in others and not _BOOKKEEPING.fullmatch(plain_name(name))
    ]
    if not table.has_header and len(free) > 1:
        free = [column for column in free if not _counts_rows(table, column)]
    if len(free) <= 1:
        return free
    for names in (_SURE_NAMES, LABEL_NAMES):
        named = [column for column in table.find(names) if column in free]
        named += [c for c in free if any(table.header[c] == table.header[n] for n in named)]
        if len(set(named)) == 1:
            return named[:1]
        if named:
            break
    if options.task == "regression" or all(is_binary(table.values(c)) for c in free):
        return free
    raise TpufitError(
        "ambiguous-labels",
        f"{table.path} has several columns that could be the label: "
        f"{', '.join(table.header[column] for column in free[:30])}.",
        "Name it with --label-column, or several with commas between them.",
    )


def names_its_label(table: Table) -> bool:
    return bool(table.find(LABEL_NAMES))


def read_labels(table: Table, columns: Sequence[int], task: str | None) -> list[Label | None]:
    """The label of each row, or None where it is blank."""
    missing = [missing_values(table.values(column)) for column in columns]
    if task == "multilabel" and len(columns) == 1:
        missing[0].discard("")  # An example may have no tag.
    labels: list[Label | None] = []
    for row, line in zip(table.rows, table.lines, strict=True):
        cells = tuple(row[column] for column in columns)
        is_blank = all(cell in blanks for cell, blanks in zip(cells, missing, strict=True))
        labels.append(None if is_blank else Label(cells, f"{table.path}, line {line:,}"))
    return labels


def group_column(table: Table, options: RawOptions) -> int | None:
    if options.group in (NO_GROUPS, FOLDER_GROUPS) and options.group not in table.header:
        return None
    if options.group:
        return table.column(options.group)
    # Grouped by its label, each class would lie wholly on one side of a split.
    names = options.label_column or ()
    labels = {*table.find(names), *(int(name) - 1 for name in names if name.isdecimal())}
    return next((column for column in table.find(GROUP_NAMES) if column not in labels), None)


def split_column(table: Table) -> int | None:
    for column in table.find(SPLIT_NAMES):
        if all(map(split_named, set(table.values(column)) - {""})):
            return column
    return None


def read_splits(table: Table) -> list[str] | None:
    """The split of each row, if a column says so and some rows are for training."""
    column = split_column(table)
    if column is None:
        return None
    names = {cell: split_named(cell) or TRAIN for cell in set(table.values(column))}
    return [names[cell] for cell in table.values(column)] if TRAIN in names.values() else None


def _counts_rows(table: Table, column: int) -> bool:
    values = table.values(column)
    return any(values == [str(first + n) for n in range(len(values))] for first in (0, 1))
