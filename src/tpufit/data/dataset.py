"""Read a packed dataset through memory maps."""

import json
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tpufit.data.arrays import gather
from tpufit.data.columns import Arrays, columns_from_json, describe_columns
from tpufit.data.indexed import IndexedSource
from tpufit.data.store import DATASET_VERSION, MANIFEST_FILE
from tpufit.files import PathLike, damaged, read_manifest


class Dataset(IndexedSource):
    """A packed dataset.

    Example:
        dataset = tpufit.Dataset("packed")
        len(dataset), dataset[0]["x"].shape, dataset.classes
        batch = next(dataset.batches(128, seed=0))
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._manifest = read_manifest(
            self.path / MANIFEST_FILE,
            "dataset",
            DATASET_VERSION,
            f"If it holds raw data, pack it first: tpufit pack {path} packed",
        )
        self.columns = columns_from_json(self._manifest["columns"])
        self.features = self._manifest["features"]
        self.classes = tuple(self._manifest["classes"] or ()) or None
        self._shards = self._manifest["shards"]
        self._starts = np.cumsum([0, *(shard["rows"] for shard in self._shards)])
        self._mapped: dict[int, Arrays] = {}
        self._mapping = threading.Lock()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {len(self):,} examples of {describe_columns(self.columns)}>"

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(self._manifest, sort_keys=True).encode())

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        if len(self._shards) == 1:
            for name, target in out.items():
                gather(self._arrays(0)[name], indices, target)
            return
        shards = np.searchsorted(self._starts, indices, side="right") - 1
        for slot, (shard, index) in enumerate(zip(shards, indices, strict=True)):
            for name, target in out.items():
                target[slot] = self._arrays(shard)[name][index - self._starts[shard]]

    def _arrays(self, number: int) -> Arrays:
        with self._mapping:
            if number not in self._mapped:
                self._mapped[number] = self._map(self._shards[number])
            return self._mapped[number]

    def _map(self, shard: dict[str, Any]) -> Arrays:
        path = self.path / shard["file"]
        size = path.stat().st_size if path.exists() else 0
        if size != shard["bytes"]:
            raise damaged("dataset", path, f"it has {size:,} of {shard['bytes']:,} bytes")
        with pa.memory_map(str(path)) as file:
            content = file.read_buffer()
        step = self._manifest["block_bytes"]
        for block, checksum in enumerate(shard["xxh3"]):
            if xxhash.xxh3_64_hexdigest(content[block * step : (block + 1) * step]) != checksum:
                raise damaged("dataset", path, f"block {block} does not match its checksum")
        batch = pa.ipc.open_file(content).get_batch(0)
        return {
            name: (batch[name].flatten() if column.shape else batch[name])
            .to_numpy()
            .view(column.dtype)
            .reshape(-1, *column.shape)
            for name, column in self.columns.items()
        }
