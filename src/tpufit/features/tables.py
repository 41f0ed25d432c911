"""CSV, TSV, JSON, JSON Lines and Parquet files as a header and rows of text."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from tpufit.errors import TpufitError
from tpufit.features.bad_files import decoding
from tpufit.features.column_names import KNOWN_NAMES, plain_name
from tpufit.features.delimited import Row, split_rows, usual_width
from tpufit.features.json_tables import Record, read_records
from tpufit.features.listing import KNOWN_SUFFIXES, suffix_of
from tpufit.features.text_encoding import read_text

_MOST_TITLE_ROWS = 30
_SAMPLED_ROWS = 5000
_TOTALS = ("total", "totals", "grandtotal", "sum")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")


@dataclasses.dataclass
class Table:
    """Cells are text with no spaces around it. Columns without a header are called 1, 2, ..."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    # The line on which each row starts or, where a format has no lines, its number.
    lines: list[int]
    has_header: bool = True

    def find(self, names: Iterable[str]) -> list[int]:
        """The columns with these names, in that order, whatever their case and punctuation."""
        plain = [plain_name(name) for name in self.header]
        found = [
            self.header.index(name) if name in self.header else plain.index(plain_name(name))
            for name in names
            if plain_name(name) in plain
        ]
        return list(dict.fromkeys(found))

    def column(self, name: str) -> int:
        """The column called `name`, or with that number, counting from 1."""
        if found := self.find([name]):
            return found[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.header):
            return int(name) - 1
        raise TpufitError(
            "bad-table", f"{self.path} has no column {name!r}.", f"Pass one of {self.header}."
        )

    def values(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def without_header(self) -> "Table":
        """The same file, for when its first row turns out to be data."""
        rows, lines = [self.header, *self.rows], [max(1, self.lines[0] - 1), *self.lines]
        return Table(self.path, _numbered(len(self.header)), rows, lines, has_header=False)


def read_table(path: Path, header_names: Collection[str] = ()) -> Table:
    """Read a table however it was saved. `header_names` help to tell its header from a title."""
    if not path.is_file():
        seen = "is a folder" if path.is_dir() else "does not exist"
        raise TpufitError("bad-table", f"{path} {seen}.", "Pass a CSV, JSON or Parquet file.")
    suffix = suffix_of(path.name).removesuffix(".gz")
    if suffix == ".parquet":
        with decoding(path, "Parquet"):
            import pyarrow.parquet

            with pyarrow.parquet.ParquetFile(path) as file:
                return _from_records(path, list(enumerate(file.read().to_pylist(), 1)))
    text = read_text(path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _from_records(path, read_records(path, text))
    names = KNOWN_NAMES | {plain_name(name) for name in header_names if not name.isdecimal()}
    return _from_rows(path, split_rows(path, text), names)


def _numbered(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def _from_records(path: Path, records: list[tuple[int, Record]]) -> Table:
    keys = dict.fromkeys(key for _, record in records for key in record)
    if not keys:
        return Table(path, [], [], [], has_header=False)
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(key.strip().casefold(), []).append(key)
    columns = list(spellings.values())
    rows = [
        [_cell(next((record[key] for key in column if key in record), None)) for column in columns]
        for _, record in records
    ]
    return Table(path, [column[0].strip() for column in columns], rows, [n for n, _ in records])


def _cell(value: Any) -> str:
    if isinstance(value, bytes):  # Some writers of Parquet do not mark their strings as such.
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _from_rows(path: Path, rows: list[Row], names: Collection[str]) -> Table:
    if not rows:
        return Table(path, [], [], [], has_header=False)
    start, has_header = _find_start(rows, names)
    first = rows[start].cells
    width = len(first) if has_header else usual_width(rows[start:])
    body = [
        row
        for row in rows[start + has_header :]
        if not (has_header and row.cells == first) and not _is_comment(row, width)
    ]
    if len(body) > 1 and _is_total(body[-1]):
        body.pop()
    for line, cells in body:
        if any(cells[width:]):
            raise TpufitError(
                "bad-table",
                f"{path}, line {line:,} has {len(cells)} cells where the table has {width}: "
                f"{cells!r:.200}.",
                "Put quotes around a cell that holds the delimiter.",
            )
        cells[:] = [*cells, *[""] * (width - len(cells))][:width]
    titles = first if has_header else [""] * width
    used = [c for c in range(width) if titles[c] or any(row.cells[c] for row in body)]
    return Table(
        path,
        [titles[c] for c in used] if has_header else _numbered(len(used)),
        [row.cells if len(used) == width else [row.cells[c] for c in used] for row in body],
        [row.line for row in body],
        has_header,
    )


def _is_comment(row: Row, width: int) -> bool:
    return width > 1 and row.cells[0].startswith("#") and not any(row.cells[1:])


def _is_total(row: Row) -> bool:
    name, *sums = [cell for cell in row.cells if cell] or [""]
    return plain_name(name) in _TOTALS and bool(sums) and all(map(_NUMBER.fullmatch, sums))


def _find_start(rows: list[Row], names: Collection[str]) -> tuple[int, bool]:
    """The first row that is not a title, and whether it is a header."""
    sample = rows[:_SAMPLED_ROWS]
    filled = [sum(map(bool, row.cells)) for row in sample]
    fullest = sorted(filled)[len(filled) // 2]
    # pandas leaves the header of its index empty.
    candidates = [
        index
        for index, row in enumerate(sample[:_MOST_TITLE_ROWS])
        if filled[index] + (not row.cells[0]) >= fullest and not row.cells[0].startswith("# ")
    ]
    known = {i: sum(plain_name(cell) in names for cell in rows[i].cells) for i in candidates}
    for index in sorted(filter(known.get, candidates), key=lambda i: -known[i]):
        follows_data = any(_is_data(sample, i, numbers=False) for i in candidates if i < index)
        if not follows_data and not _is_data(sample, index, numbers=False):
            return index, True
    first = candidates[0] if candidates else 0
    return first, fullest > 1 and not _is_data(sample, first, numbers=True)


def _is_data(rows: list[Row], index: int, *, numbers: bool) -> bool:
    """Whether a row looks like those below it, as a header does not."""
    cells = rows[index].cells
    below = [row.cells for row in rows[index + 1 :] if row.cells != cells]
    for column, cell in enumerate(cells):
        values = {row[column] for row in below if column < len(row)}
        is_file_name = suffix_of(cell) in KNOWN_SUFFIXES and " " not in cell
        # A header such as id,0,1,2 numbers its columns.
        recurs = cell in values and (numbers or len(cells) < 3 or not cell.isdecimal())
        if cell and (recurs or is_file_name):
            return True
        if numbers and (_NUMBER.fullmatch(cell) or cell.count(" ") >= 5):
            return True
    return False
