"""Raw examples as a source, decoded by a feature spec as they are read."""

from collections.abc import Sequence

import numpy as np
import xxhash

from tpufit.data.columns import Arrays, Column
from tpufit.data.indexed import IndexedSource
from tpufit.features.bad_files import bad_file
from tpufit.features.spec import Example, FeatureSpec, extract


class RawFiles(IndexedSource):
    def __init__(self, examples: Sequence[Example], features: FeatureSpec) -> None:
        self.ids = [example.id for example in examples]
        self._raws = [example.raw for example in examples]
        self.features = self._spec = features
        first = extract(features, self._raws[0])
        self.columns = {name: Column(a.shape, a.dtype.name) for name, a in first.items()}

    def __len__(self) -> int:
        return len(self._raws)

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(ascii(self._raws).encode())

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        for index in np.unique(indices):
            for name, array in extract(self._spec, self._raws[index]).items():
                if array.shape != self.columns[name].shape:
                    raise bad_file(
                        self._raws[index],
                        f"its shape is {array.shape}, "
                        f"but that of {self._raws[0]} is {self.columns[name].shape}",
                        "Pack with --size to bring every example to one size.",
                    )
                out[name][indices == index] = array
