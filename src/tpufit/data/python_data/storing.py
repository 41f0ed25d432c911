"""Write a Python source into a packed dataset."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpufit.console import Progress
from tpufit.data import manifest
from tpufit.data.columns import Arrays, describe_columns
from tpufit.data.dataset import Dataset
from tpufit.data.indexed import IndexedSource
from tpufit.data.python_data.base import PythonSource
from tpufit.data.python_data.sampling import digest
from tpufit.data.python_data.schema import rows_of
from tpufit.data.source import BatchLayout, Source
from tpufit.data.store import DatasetWriter
from tpufit.files import PathLike

_CHUNK_BYTES = 16 << 20
_CHUNK_SECONDS = 0.5


def signature(source: PythonSource) -> dict[str, Any]:
    """What can be known of a source's content without a pass over it."""
    return {
        "length": source.reader.length,
        "columns": describe_columns(source.columns),
        "first item": digest(source.profile.sample.items[0]),
    }


def store(source: PythonSource, out: PathLike, overwrite: bool = False) -> Dataset:
    """An indexable continues after a kill. A stream cannot skip, so it starts again."""
    fixed, sample = source.with_fixed_shapes(), source.profile.sample
    can_continue = isinstance(fixed, IndexedSource) and not sample.is_random
    key = manifest.digest(signature(source)) if can_continue else None
    rate = sum(map(rows_of, source.profile.chunks)) / max(sample.seconds, 1e-4)
    row_bytes = sum(column.nbytes for column in fixed.columns.values())
    # Small enough for the progress of a slow source to show.
    rows = min(rate * _CHUNK_SECONDS, _CHUNK_BYTES / max(row_bytes, 1), fixed.examples or math.inf)
    with (
        DatasetWriter(out, key=key, expected=fixed.examples, overwrite=overwrite) as writer,
        Progress("Packing", fixed.examples, "examples", len(writer)) as progress,
    ):
        for chunk in _chunks(fixed, len(writer), math.ceil(rows)):
            writer.add_rows(chunk)
            writer.checkpoint(len(writer))
            progress.advance(rows_of(chunk))
        return writer.finish(classes=fixed.classes)


def _chunks(source: Source, start: int, rows: int) -> Iterator[Arrays]:
    if start and isinstance(source, IndexedSource):
        if start == len(source):
            return
        source = source.subset(np.arange(start, len(source)))
    for batch in source.in_order(BatchLayout.whole(rows)):
        yield {name: array[: batch.rows] for name, array in batch.arrays.items()}
