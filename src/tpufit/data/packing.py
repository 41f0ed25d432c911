"""`pack`: raw data to a packed dataset."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpufit.console import Progress
from tpufit.data.columns import Arrays
from tpufit.data.dataset import Dataset
from tpufit.data.opening import open_source
from tpufit.data.raw_files import RawFiles
from tpufit.data.source import BatchLayout, Source
from tpufit.data.store import MANIFEST_FILE, DatasetWriter
from tpufit.errors import TpufitError
from tpufit.features.spec import find_examples, image_spec, parse_size
from tpufit.files import PathLike, holds_files

_CHUNK_BYTES = 16 << 20


def pack(
    source: Any,
    out: PathLike,
    *,
    size: str | Sequence[int] | None = None,
    overwrite: bool = False,
) -> Dataset:
    """Store `source`, a folder of class folders of images or arrays as `(x, y)`, in `out`.

    Example:
        dataset = tpufit.pack("flowers", "packed", size="224x224")
    """
    out = Path(out)
    if holds_files(out) and not (overwrite and (out / MANIFEST_FILE).exists()):
        raise TpufitError(
            "output-exists",
            f"{out} already holds files.",
            "Choose another folder, or pass --overwrite to replace a packed dataset.",
        )
    is_path = isinstance(source, str | os.PathLike)
    opened = _class_folders(Path(source), parse_size(size)) if is_path else open_source(source)
    with DatasetWriter(out, expected=opened.examples, overwrite=overwrite) as writer:
        for chunk in _chunks(opened):
            writer.add_rows(chunk)
        return writer.finish(features=opened.features, classes=opened.classes)


def _class_folders(folder: Path, size: tuple[int, ...] | None) -> RawFiles:
    spec = image_spec(size)
    paths = [path for path in find_examples(spec, folder) if path.parent != folder]
    if not paths:
        raise TpufitError(
            "no-examples",
            f"{folder} has no class folders of images.",
            f"Lay the images out as {folder}/CLASS/photo.jpg.",
        )
    classes, labels = np.unique(
        [p.relative_to(folder).parts[0] for p in paths], return_inverse=True
    )
    return RawFiles(paths, spec, labels.astype(np.int32), tuple(classes.tolist()))


def _chunks(source: Source) -> Iterator[Arrays]:
    row_bytes = sum(np.empty(c.shape, c.dtype).nbytes for c in source.columns.values())
    rows = max(1, min(_CHUNK_BYTES // row_bytes, 256 if source.features else 65536))
    with Progress("Packing", source.examples, "examples") as progress:
        for batch in source.in_order(BatchLayout.whole(rows)):
            yield {name: array[: batch.rows] for name, array in batch.arrays.items()}
            progress.advance(batch.rows)
