"""Sources with a length and random access, which is what makes resuming exact."""

import abc
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xxhash

from tpufit.data.columns import Arrays, Column
from tpufit.data.loader import Request, load
from tpufit.data.order import example_rng, shuffled_indices
from tpufit.data.source import Augment, Batch, BatchLayout, Source
from tpufit.errors import TpufitError, check_count


class IndexedSource(Source):
    """A source whose subclass supplies `len`, `read_into` and `fingerprint`."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        """Copy the rows `indices` of each column named in `out`. Threads call this at once."""

    @property
    def examples(self) -> int:
        return len(self)

    def read(self, indices: np.ndarray, names: Sequence[str] | None = None) -> Arrays:
        columns = {name: self.columns[name] for name in names or self.columns}
        out = {name: np.empty((len(indices), *c.shape), c.dtype) for name, c in columns.items()}
        self.read_into(indices, out)
        return out

    def __getitem__(self, index: int) -> Arrays:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no example {index} among {len(self)}.")
        return {name: rows[0] for name, rows in self.read(np.array([index % len(self)])).items()}

    def batches(self, batch_size: int, *, seed: int, start_step: int = 0) -> Iterator[Arrays]:
        """An endless shuffled stream of full batches; step n is the same from any `start_step`."""
        layout = BatchLayout.whole(check_count("batch_size", batch_size))
        seed, start_step = check_count("seed", seed, 0), check_count("start_step", start_step, 0)
        return (batch.arrays for batch in self.shuffled(layout, seed, start_step))

    def shuffled(
        self, layout: BatchLayout, seed: int, start_step: int = 0, augment: Augment | None = None
    ) -> Iterator[Batch]:
        rows = layout.slots % layout.size
        steps = enumerate(shuffled_indices(len(self), layout.size, seed, start_step), start_step)
        requests = (
            Request(indices[rows], step * layout.size + rows, layout.size)
            for step, indices in steps
        )
        if augment is None:
            return load(self._fill, self.columns, requests)
        sample = _augmented(augment, self[0], example_rng(seed, 0))
        columns = {name: Column(array.shape, array.dtype.name) for name, array in sample.items()}
        return load(functools.partial(self._fill_augmented, augment, seed), columns, requests)

    def in_order(self, layout: BatchLayout) -> Iterator[Batch]:
        def requests() -> Iterator[Request]:
            for start in range(0, len(self), layout.size):
                rows = min(layout.size, len(self) - start)
                indices = start + layout.slots % rows
                yield Request(indices, indices, rows)

        return load(self._fill, self.columns, requests())

    def _fill(self, indices: np.ndarray, positions: np.ndarray, out: Arrays) -> None:
        self.read_into(indices, out)

    def _fill_augmented(
        self, augment: Augment, seed: int, indices: np.ndarray, positions: np.ndarray, out: Arrays
    ) -> None:
        stored = self.read(indices)
        expected = {name: array.shape[1:] for name, array in out.items()}
        for row, position in enumerate(positions):
            example = {name: array[row] for name, array in stored.items()}
            example = _augmented(augment, example, example_rng(seed, position))
            shapes = {name: array.shape for name, array in example.items()}
            if shapes != expected:
                raise TpufitError(
                    "bad-augment",
                    f"augment gave example {indices[row]} the shapes {shapes}, "
                    f"but example 0 got {expected}.",
                    "Return the same shapes for every example.",
                )
            for name, array in example.items():
                if not np.can_cast(array.dtype, out[name].dtype, "same_kind"):
                    raise TpufitError(
                        "bad-augment",
                        f"augment made {name} {array.dtype} for example {indices[row]}, "
                        f"but {out[name].dtype} for example 0.",
                        "Return the same dtypes for every example.",
                    )
                out[name][row] = array

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Subset":
        """The examples at `indices`, without copying them."""
        return Subset(self, indices)


def _augmented(augment: Augment, example: Arrays, rng: np.random.Generator) -> Arrays:
    result = augment(dict(example), rng)
    if not isinstance(result, Mapping):
        raise TpufitError(
            "bad-augment",
            f"augment returned a {type(result).__name__}.",
            'Return a dict of the entries that changed, as in {"x": example["x"][:, ::-1]}.',
        )
    return {name: np.asarray(array) for name, array in {**example, **result}.items()}


class Subset(IndexedSource):
    """Some examples of another source."""

    def __init__(self, parent: IndexedSource, indices: Sequence[int] | np.ndarray) -> None:
        chosen = np.asarray(indices)
        is_list_of_indices = chosen.ndim == 1 and chosen.size > 0 and chosen.dtype.kind in "iu"
        if not is_list_of_indices or chosen.min() < 0 or chosen.max() >= len(parent):
            raise TpufitError(
                "bad-argument",
                f"indices is {chosen!r:.200}.",
                f"Pass at least one whole number, each from 0 to {len(parent) - 1}.",
            )
        self.parent, self.indices = parent, chosen.astype(np.int64)
        self.columns, self.classes, self.features = parent.columns, parent.classes, parent.features

    def __len__(self) -> int:
        return len(self.indices)

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        self.parent.read_into(self.indices[indices], out)

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.parent.fingerprint().encode() + self.indices.tobytes())
