"""Read a packed dataset."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpufit.columns import Arrays, columns_from_json, describe_columns
from tpufit.data.indexed import IndexedSource
from tpufit.data.source import StoredExample
from tpufit.errors import quoted
from tpufit.files import PathLike, check_path
from tpufit.storage.bucket_path import BucketPath
from tpufit.storage.transfers import local_copy
from tpufit.store.manifest import MANIFEST_FILE, Manifest, Skipped, digest, read_dataset_manifest
from tpufit.store.row_digests import content_of
from tpufit.store.shards import Locate, file_opener, locator, open_shard
from tpufit.store.stored_columns import StoredColumn, StoredImage, read_ids
from tpufit.store.writer import staging_folders

# Columns of small rows are copied into memory up to this total, and mapped beyond it.
_MOST_RESIDENT_BYTES = 256 << 20


class Dataset(IndexedSource):
    """A packed dataset.

    Example:
        dataset = tpufit.Dataset("packed")
        len(dataset), dataset[0]["x"].shape, dataset.classes
        batch = next(dataset.batches(128, seed=0))

    Attributes:
        columns: The shape and dtype of each entry of an example; -1 is a size that varies.
        classes: The class names in label order, or None.
        skipped: The name of each input that packing left out, and the reason.
    """

    def __init__(self, path: PathLike) -> None:
        check_path("The dataset", path)
        locate = locator(path)
        fix = f"If it holds raw data, pack it first: tpufit pack {quoted(path)} packed"
        file = locate(MANIFEST_FILE)
        if isinstance(file, BucketPath):
            file = local_copy(str(file))
        elif any(folder.exists() for folder in staging_folders(Path(path))):
            fix = "Packing it has not finished. If it was stopped, the same command continues it."
        self._open(path, locate, read_dataset_manifest(file, fix))

    def _open(self, path: PathLike, locate: Locate, manifest: Manifest) -> None:
        self.path: Path | str = str(url) if (url := BucketPath.of(path)) else Path(path)
        self._locate, self._manifest = locate, manifest
        self.columns = columns_from_json(manifest["columns"])
        self.features = manifest["features"]
        self.classes = tuple(manifest["classes"] or ()) or None
        self.skipped = [Skipped(*pair) for pair in manifest["skipped"]]
        open_file = file_opener()
        self._files = [
            open_shard(s, manifest["block_bytes"], locate(s["file"]), open_file)
            for s in manifest["shards"]
        ]
        self._ends = list(itertools.accumulate(shard["rows"] for shard in manifest["shards"]))
        if url is None:  # In a bucket, each look would be a request.
            for file in self._files:
                file.check()
        self._stored = {n: StoredColumn(self._files, n, c) for n, c in self.columns.items()}
        self._small = [name for name, stored in self._stored.items() if stored.has_small_rows]
        resident = 0
        for name in sorted(self._small, key=lambda name: self._stored[name].gathered_row_bytes):
            resident += len(self) * self._stored[name].gathered_row_bytes
            if resident <= _MOST_RESIDENT_BYTES:
                self._stored[name].keep_in_memory()

    def __len__(self) -> int:
        return self._ends[-1]

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {len(self):,} examples of {describe_columns(self.columns)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.path.absolute() if isinstance(self.path, Path) else self.path,)

    @functools.cached_property
    def ids(self) -> list[str] | None:
        """The name of each example, such as its file's stem, if the source had names."""
        if self._files[0].entry["ids"] is None:
            return None
        return [name for file in self._files for name in read_ids(file)]

    @functools.cached_property
    def splits(self) -> dict[str, "Dataset"]:
        """The parts that were packed apart from this one, such as "validation" and "test"."""
        return {name: self._split(name) for name in self._manifest["splits"]}

    def _split(self, name: str) -> "Dataset":
        split, locate = Dataset.__new__(Dataset), self._locate
        path = f"{str(self.path).rstrip('/')}/{name}"
        split._open(path, lambda file: locate(f"{name}/{file}"), self._manifest["splits"][name])
        return split

    @property
    def stored_bytes(self) -> int:
        """The size of the shards, without those of `splits`."""
        return sum(file.entry["bytes"] for file in self._files)

    def verify(self) -> None:
        """Read every byte now, of `splits` too, and raise a `TpufitError` that names any damage.

        Example:
            tpufit.Dataset("packed").verify()
        """
        for file in self._files:
            file.verify()
        for split in self.splits.values():
            split.verify()

    def fingerprint(self) -> str:
        """A digest of the content, which is the same wherever the dataset lies or was packed.

        Example:
            assert dataset.fingerprint() == tpufit.Dataset(dataset.path).fingerprint()
        """
        content = content_of(self._manifest["shards"])
        return digest([content, self._manifest["columns"], self.features, self.classes])

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        self._check_shard_of(indices[0])
        for name, target in out.items():
            stored = self._stored[name]
            if stored.is_image:
                for row, image in enumerate(stored.examples(indices.tolist())):
                    assert isinstance(image, StoredImage)
                    target[row] = image.decode()
            elif target.flags.c_contiguous and target.dtype == stored.column.dtype:
                stored.read_into(indices, target)
            else:
                target[...] = self.read(indices, [name])[name]

    def stored_examples(
        self, indices: np.ndarray, to_crop: bool = False
    ) -> Iterator[StoredExample]:
        self._check_shard_of(indices[0])
        small = self.read(indices, self._small) if self._small else {}
        names, listed = tuple(self._stored), indices.tolist()
        columns = [
            small[n] if n in small else self._stored[n].examples(listed, to_crop) for n in names
        ]
        for values in zip(*columns, strict=True):
            yield dict(zip(names, values, strict=True))

    def _stored_inputs(self, indices: np.ndarray, others: Arrays, to_crop: bool) -> list[Any]:
        self.read_into(indices, others)
        if "x" in self._small:
            return list(self.read(indices, ["x"])["x"])
        return list(self._stored["x"].examples(indices.tolist(), to_crop))

    def _in_bytes(self) -> tuple[IndexedSource, Arrays]:
        pairs = {n: pair for n, s in self._stored.items() if (pair := s.wide_pair) is not None}
        view = Dataset.__new__(Dataset)
        vars(view).update(vars(self))
        view._stored = self._stored | {name: self._stored[name].in_bytes() for name in pairs}
        view.columns = {name: stored.column for name, stored in view._stored.items()}
        return view, pairs

    def _check_shard_of(self, index: int) -> None:
        """One look a call is cheap, and soon notices damage even to rows that are in memory."""
        self._files[bisect.bisect_right(self._ends, index)].check()
