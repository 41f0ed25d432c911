"""Anything with `len` and indexing that gives single examples of one shape."""

import numpy as np
import xxhash

from tpufit.data.columns import Arrays
from tpufit.data.indexed import IndexedSource
from tpufit.data.python_data.base import Profile, PythonSource
from tpufit.data.python_data.readers import Indexed
from tpufit.data.python_data.sampling import digest
from tpufit.data.python_data.schema import as_chunk

_HASHED_EXAMPLES = 256


class IndexableSource(PythonSource, IndexedSource):
    """Shuffled, resumed and divided among hosts exactly as arrays are."""

    def __init__(self, reader: Indexed, profile: Profile) -> None:
        super().__init__(reader, profile)
        self._indexed = reader

    def __len__(self) -> int:
        return self.reader.length or 0

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        # Padding repeats indices, and the source may be slow.
        for index in dict.fromkeys(indices.tolist()):
            where = self.reader.where(index)
            chunk = as_chunk(self._indexed.item(index), False, where)
            chunk = self.profile.schema.conform(chunk, where)
            rows = indices == index
            for name, target in out.items():
                target[rows] = chunk[name]

    def fingerprint(self) -> str:
        if type(self.reader.source) is not list:
            return super().fingerprint()
        # A plain list runs no code, so its content can be relied on.
        indices = range(0, len(self), len(self) // _HASHED_EXAMPLES + 1)
        digests = "".join(digest(self._indexed.item(index)) for index in indices)
        return xxhash.xxh3_64_hexdigest(digests.encode())
