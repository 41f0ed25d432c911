"""Read every example of a dataset once, for its digest, shape, label and any NaN."""

import collections
import dataclasses
from typing import Any

import numpy as np
import xxhash

from tpufit.console import Progress
from tpufit.data.dataset import Dataset
from tpufit.data.encoded_images import EncodedImage

_ROWS_AT_ONCE = 256


@dataclasses.dataclass
class Census:
    """One part of a dataset.

    Attributes:
        digests: Of each example's inputs, as they are stored.
        labels: Each example's class, where the labels are classes.
        not_finite: For each column, the examples that hold NaN or infinity.
    """

    name: str
    dataset: Dataset
    digests: np.ndarray
    labels: np.ndarray | None
    shapes: collections.Counter[tuple[int, ...]]
    not_finite: dict[str, list[int]]

    def name_of(self, index: int) -> str:
        ids = self.dataset.ids
        return f"{self.name} {ids[index] if ids else f'#{index}'}"


def input_columns(dataset: Dataset) -> list[str]:
    return [name for name in dataset.columns if name.partition("/")[0] == "x"]


def take_census(name: str, dataset: Dataset) -> Census:
    inputs, count = input_columns(dataset), len(dataset)
    floats = [n for n, column in dataset.columns.items() if np.dtype(column.dtype).kind == "f"]
    digests = np.empty(count, np.uint64)
    shapes: collections.Counter[tuple[int, ...]] = collections.Counter()
    not_finite = collections.defaultdict(list)
    with Progress(f"Reading {name}", count, "examples") as progress:
        for start in range(0, count, _ROWS_AT_ONCE):
            indices = np.arange(start, min(start + _ROWS_AT_ONCE, count))
            for index, example in enumerate(dataset.stored_examples(indices), start):
                digest = xxhash.xxh3_64()
                for column in inputs:
                    digest.update(_content(example[column]))
                digests[index] = digest.intdigest()
                shapes.update([tuple(example[column].shape) for column in inputs[:1]])
                for column in floats:
                    if not np.isfinite(example[column]).all():
                        not_finite[column].append(index)
            progress.advance(len(indices))
    return Census(name, dataset, digests, _labels(dataset), shapes, dict(not_finite))


def _content(value: Any) -> bytes:
    return bytes(value.content) if isinstance(value, EncodedImage) else np.asarray(value).tobytes()


def _labels(dataset: Dataset) -> np.ndarray | None:
    column = dataset.columns.get("y")
    if column is None or column.shape not in ((), (1,)) or np.dtype(column.dtype).kind not in "iub":
        return None
    labels = dataset.read(np.arange(len(dataset)), ["y"])["y"].ravel().astype(np.int64)
    # Unnamed whole numbers may be counts, not classes.
    return labels if dataset.classes or len(np.unique(labels)) <= len(labels) / 4 else None
