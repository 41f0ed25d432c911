"""Raw files as a source, decoded by a feature spec as they are read."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from tpufit.data.columns import Arrays, Column
from tpufit.data.indexed import IndexedSource
from tpufit.errors import TpufitError
from tpufit.features.spec import FeatureSpec, extract


class RawFiles(IndexedSource):
    def __init__(
        self,
        paths: Sequence[Path],
        features: FeatureSpec,
        labels: np.ndarray | None = None,
        classes: tuple[str, ...] | None = None,
    ) -> None:
        self.paths, self._spec, self._labels = paths, features, labels
        self.features, self.classes = features, classes
        first = extract(features, paths[0])
        self.columns = {name: Column(a.shape, a.dtype.name) for name, a in first.items()}
        if labels is not None:
            self.columns["y"] = Column.of_batch(labels)

    def __len__(self) -> int:
        return len(self.paths)

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest("\0".join(map(str, self.paths)).encode())

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        if self._labels is not None:
            out["y"][...] = self._labels[indices]
        for index in np.unique(indices):
            for name, array in extract(self._spec, self.paths[index]).items():
                if array.shape != self.columns[name].shape:
                    raise TpufitError(
                        "bad-file",
                        f"{self.paths[index]} has the shape {array.shape}, "
                        f"but {self.paths[0]} has {self.columns[name].shape}.",
                        "Pack with --size to bring every example to one size.",
                    )
                out[name][indices == index] = array
