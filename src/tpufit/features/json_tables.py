"""JSON and JSON Lines to records."""

import json
import re
from pathlib import Path
from typing import Any

from tpufit.errors import TpufitError

Record = dict[str, Any]

_SPACE = re.compile(r"\s*")


def read_records(path: Path, text: str) -> list[tuple[int, Record]]:
    """Each record with its line or number, from a list, lines, or a mapping keyed by id."""
    values = _values(path, text)
    is_lines = ".jsonl" in path.name.lower() or ".ndjson" in path.name.lower()
    if len(values) == 1 and (isinstance(values[0][1], list) or not is_lines):
        values = list(enumerate(_unwrap(values[0][1]), 1))
    for number, value in values:
        if not isinstance(value, dict):
            raise TpufitError(
                "bad-table",
                f"{path}: record {number:,} is {json.dumps(value)[:60]}, not an object.",
                'Write each as {"id": ..., "label": ...}, or map file names to {"label": ...}.',
            )
    return values


def _values(path: Path, text: str) -> list[tuple[int, Any]]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Record:
        record: Record = {}
        for key, value in pairs:
            if record.setdefault(key, value) is not value and record[key] != value:
                raise TpufitError(
                    "bad-table",
                    f"{path} gives {key!r} twice, with different values.",
                    "Remove one of them.",
                )
        return record

    decoder = json.JSONDecoder(strict=False, object_pairs_hook=without_repeats)
    values, start, end, line = [], 0, 0, 1
    try:
        while (following := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line += text.count("\n", start, following)
            start = following
            value, end = decoder.raw_decode(text, start)
            values.append((line, value))
    except (ValueError, RecursionError) as error:
        raise TpufitError(
            "bad-table",
            f"{path} is not valid JSON: {error}.",
            "Correct it there. JSON has no comments, single quotes or trailing commas.",
        ) from error
    return values


def _unwrap(content: Any) -> list[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    lists = [v for v in content.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1:
        return lists[0]
    # The key comes first and wins, even if the record has an id of its own.
    return [
        {"id": key} | (value if isinstance(value, dict) else {"label": value}) | {"id": key}
        for key, value in content.items()
    ]
