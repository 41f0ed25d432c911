"""Write a packed dataset: Arrow IPC files of one record batch each, then the manifest."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tpufit.data.columns import Arrays, Column, columns_to_json
from tpufit.features.spec import FeatureSpec
from tpufit.files import write_json

DATASET_VERSION = 1
MANIFEST_FILE = "dataset.json"
BLOCK_BYTES = 4 << 20
SHARD_BYTES = 256 << 20


def write_dataset(
    folder: Path,
    chunks: Iterable[Arrays],
    *,
    features: FeatureSpec | None,
    classes: Sequence[str] | None,
) -> None:
    """Store `chunks`, each some rows of every column, in the empty `folder`."""
    shards: list[dict[str, Any]] = []
    waiting: list[Arrays] = []
    waiting_bytes = 0
    for chunk in chunks:
        columns = {name: Column.of_batch(array) for name, array in chunk.items()}
        waiting.append(chunk)
        waiting_bytes += sum(array.nbytes for array in chunk.values())
        if waiting_bytes >= SHARD_BYTES:
            shards.append(_write_shard(folder, len(shards), waiting))
            waiting, waiting_bytes = [], 0
    if waiting:
        shards.append(_write_shard(folder, len(shards), waiting))
    manifest = {
        "format": "tpufit-dataset",
        "version": DATASET_VERSION,
        "columns": columns_to_json(columns),
        "features": features,
        "classes": classes,
        "block_bytes": BLOCK_BYTES,
        "shards": shards,
    }
    write_json(folder / MANIFEST_FILE, manifest)


def _write_shard(folder: Path, number: int, chunks: list[Arrays]) -> dict[str, Any]:
    path = folder / f"part-{number:05d}.arrow"
    batch = pa.record_batch(
        {name: _to_arrow(np.concatenate([chunk[name] for chunk in chunks])) for name in chunks[0]}
    )
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)
    with path.open("rb") as file:
        blocks = [xxhash.xxh3_64_hexdigest(b) for b in iter(lambda: file.read(BLOCK_BYTES), b"")]
    return {"file": path.name, "rows": len(batch), "bytes": path.stat().st_size, "xxh3": blocks}


def _to_arrow(array: np.ndarray) -> pa.Array:
    # Arrow packs booleans into bits, which NumPy cannot view.
    values = pa.array((array.view(np.uint8) if array.dtype == bool else array).reshape(-1))
    if array.ndim == 1:
        return values
    return pa.FixedSizeListArray.from_arrays(values, math.prod(array.shape[1:]))
