"""Sources with a length and random access, which is what makes resuming exact."""

import abc
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from tpufit.columns import Arrays, Column
from tpufit.data.augmentations import (
    augmented,
    decoded,
    map_planes,
    put_row,
    read_size,
    takes_stored,
)
from tpufit.data.fused import FusedSteps
from tpufit.data.library_transforms import adapted
from tpufit.data.loader import BatchRequest, Fill, load
from tpufit.data.order import example_rng, example_rngs, shuffled_indices
from tpufit.data.source import Augment, Batch, BatchLayout, Source, StoredExample
from tpufit.data.splits import FOLD_COLUMN, fold_indices, own_fold_indices, split_indices, strata_of
from tpufit.errors import TpufitError, bad_argument, check_choice, check_count, option
from tpufit.features.masks.grids import resize_mask
from tpufit.features.resizing import resize_image
from tpufit.store.encoded_images import EncodedImage
from tpufit.store.kept_images import KeptImage, keeping

# Examples on their way to an augmentation are read in pieces that stay in the cache.
_STAGED_BYTES = 1 << 20
_SIZED_KINDS = ("image", "video")
# Longer labels, like those of more axes, are masks or sequences, and are not stratified.
_MOST_LABEL_VALUES = 10_000


class IndexedSource(Source):
    """Examples that are read by number, such as a part of a dataset, or several combined.

    A subclass supplies `len`, `read_into` and `fingerprint`.

    Example:
        train, validation = tpufit.Dataset("packed").split(0.2)
        print(len(train), train[0]["x"].shape)
    """

    _was_read_in_order = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        """Copy the rows `indices` of each column named in `out`. Threads call this at once."""

    @property
    def examples(self) -> int:
        return len(self)

    @property
    def groups(self) -> list[int] | None:
        """The `group` of each example, such as its patient's number, if there is that column."""
        if "group" not in self.columns or self.columns["group"].shape:
            return None
        return self.read(np.arange(len(self)), ["group"])["group"].tolist()

    def read(
        self, indices: Sequence[int] | np.ndarray, names: Sequence[str] | None = None
    ) -> Arrays:
        """The rows `indices` of the columns `names`, by default of all.

        Example:
            labels = dataset.read(range(len(dataset)), ["y"])["y"]
        """
        chosen = _checked_indices(indices, len(self))
        for name in names or ():
            check_choice("A column's name", name, tuple(self.columns))
        columns = _batchable({name: self.columns[name] for name in names or self.columns})
        out = {name: np.empty((len(chosen), *c.shape), c.dtype) for name, c in columns.items()}
        self.read_into(chosen, out)
        return out

    def stored_examples(
        self, indices: np.ndarray, to_crop: bool = False
    ) -> Iterator[StoredExample]:
        """Private copies of single examples, of any size, with image files still encoded.

        With `to_crop`, large images may be left unread too.
        """
        step = max(1, _STAGED_BYTES // max(1, sum(c.nbytes for c in self.columns.values())))
        for start in range(0, len(indices), step):
            rows = self.read(piece := indices[start : start + step])
            for row in range(len(piece)):
                yield {name: array[row] for name, array in rows.items()}

    def _stored_inputs(self, indices: np.ndarray, others: Arrays, to_crop: bool) -> list[Any]:
        """The `x` of each of `stored_examples`, to read and not to change.

        The columns named in `others` are copied there.
        """
        examples = list(self.stored_examples(indices, to_crop))
        for name, target in others.items():
            target[...] = [decoded({name: example[name]})[name] for example in examples]
        return [example["x"] for example in examples]

    def decode(self, example: StoredExample) -> Arrays:
        """One of `stored_examples` as users see it."""
        return decoded(example)

    def __getitem__(self, index: int) -> Arrays:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no example {index} among {len(self)}.")
        return self.decode(next(self.stored_examples(np.array([int(index) % len(self)]))))

    def batches(
        self, batch_size: int, *, seed: int, start_step: int = 0, augment: Augment | None = None
    ) -> Iterator[Arrays]:
        """An endless shuffled stream of full batches; step n is the same from any `start_step`.

        A batch stays valid for as long as it is kept.

        Example:
            batch = next(dataset.batches(8, seed=0, augment=tpufit.augment.RandomFlip()))
        """
        layout = BatchLayout.whole(check_count("batch_size", batch_size))
        seed, start_step = check_count("seed", seed, 0), check_count("start_step", start_step, 0)
        if seed >= 2**64:
            raise TpufitError("bad-argument", f"seed is {seed}.", "Pass a seed below 2**64.")
        if augment is not None and (not callable(augment) or isinstance(augment, type)):
            raise bad_argument(
                "augment",
                augment,
                "Pass a function of (example, rng), such as tpufit.augment.RandomFlip().",
            )
        batches = self.shuffled(layout, seed, start_step, adapted(augment))
        return (batch.arrays for batch in batches)

    def shuffled(
        self, layout: BatchLayout, seed: int, start_step: int = 0, augment: Augment | None = None
    ) -> Iterator[Batch]:
        return load(*self._filling(seed, augment), self._requests(layout, seed, start_step))

    def _requests(self, layout: BatchLayout, seed: int, start_step: int) -> Iterator[BatchRequest]:
        size, rows = layout.size, layout.slots % layout.size
        is_whole = np.array_equal(rows, np.arange(size))
        steps = enumerate(shuffled_indices(len(self), size, seed, start_step), start_step)
        for step, indices in steps:
            yield BatchRequest(indices if is_whole else indices[rows], step * size + rows, size)

    def _filling(self, seed: int, augment: Augment | None) -> tuple[Fill, dict[str, Column]]:
        """What fills the rows of training batches, and the columns that it fills."""
        if augment is None:
            return functools.partial(_keeping, self._fill), _batchable(self.columns)
        first = next(self._to_augment(augment, np.zeros(1, np.int64)))
        sample = augmented(augment, first, example_rng(seed, 0))
        columns = {name: Column(array.shape, array.dtype.name) for name, array in sample.items()}
        if (fused := self._fused(augment)) and (fused.crop or columns == self.columns):
            return functools.partial(_keeping, self._fill_fused, fused, seed), columns
        return functools.partial(_keeping, self._fill_augmented, augment, seed), columns

    def _fused(self, augment: Augment) -> FusedSteps | None:
        return FusedSteps.of(augment, self.columns)

    def in_order(self, layout: BatchLayout) -> Iterator[Batch]:
        # One pass, as in predicting, is not worth the memory. Validation comes again.
        fill = functools.partial(_keeping, self._fill) if self._was_read_in_order else self._fill

        def requests() -> Iterator[BatchRequest]:
            for start in range(0, len(self), layout.size):
                rows = min(layout.size, len(self) - start)
                indices = start + layout.slots % rows
                yield BatchRequest(indices, indices, rows)
            self._was_read_in_order = True

        return load(fill, _batchable(self.columns), requests())

    def _in_bytes(self) -> tuple["IndexedSource", Arrays]:
        """The same examples with large two-valued columns as 0 and 1, and their `Batch.pairs`."""
        return self, {}

    def _fill(self, indices: np.ndarray, positions: np.ndarray, out: Arrays) -> None:
        self.read_into(indices, out)

    def _to_augment(self, augment: Augment, indices: np.ndarray) -> Iterator[StoredExample]:
        if takes_stored(augment):
            return self.stored_examples(indices, to_crop=True)
        return map(self.decode, self.stored_examples(indices))

    def _fill_augmented(
        self, augment: Augment, seed: int, indices: np.ndarray, positions: np.ndarray, out: Arrays
    ) -> None:
        examples, rngs = self._to_augment(augment, indices), example_rngs(seed, positions.tolist())
        for row, (index, example, rng) in enumerate(zip(indices, examples, rngs, strict=True)):
            put_row(augmented(augment, example, rng), out, row, index)

    def _fill_fused(
        self, fused: FusedSteps, seed: int, indices: np.ndarray, positions: np.ndarray, out: Arrays
    ) -> None:
        images = []
        if fused.crop:
            images = self._stored_inputs(indices, _without_x(out), to_crop=True)
        else:
            self.read_into(indices, out)
        fused.fill(images, seed, positions.tolist(), out["x"])

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Subset":
        """The examples at `indices`, without copying them.

        Example:
            first_ten = dataset.subset(range(10))
        """
        return Subset(self, indices)

    def split(self, fraction: float = 0.2, *, seed: int = 0) -> tuple["Subset", "Subset"]:
        """Training and validation parts, stratified by label and with no group on both sides.

        Example:
            train, validation = dataset.split(0.2, seed=0)
            job = tpufit.Job(model=build, data=train, validation=validation)
        """
        if len(own := self._own_rows()) < len(self):
            return self._with_extra(own, *self.subset(own).split(fraction, seed=seed))
        train, validation = split_indices(self._strata(), self._group_of_each(), fraction, seed)
        return self.subset(train), self.subset(validation)

    def folds(self, k: int = 5, *, seed: int = 0) -> list[tuple["Subset", "Subset"]]:
        """`k` pairs like those of `split`, in which each example is validated on once.

        If the labels' table had a column `fold` with `k` values, those are the folds.

        Example:
            jobs = [tpufit.Job(model=build, data=a, validation=b) for a, b in dataset.folds(5)]
        """
        if len(own := self._own_rows()) < len(self):
            return [self._with_extra(own, *pair) for pair in self.subset(own).folds(k, seed=seed)]
        folds = None
        if FOLD_COLUMN in self.columns:
            folds = own_fold_indices(self.read(np.arange(len(self)), [FOLD_COLUMN])[FOLD_COLUMN], k)
        folds = folds or fold_indices(self._strata(), self._group_of_each(), k, seed)
        return [(self.subset(train), self.subset(validation)) for train, validation in folds]

    def resized(self, size: int | str | Sequence[int]) -> "Resized":
        """The same images or clips, stretched to `size` as they are read, and so by `predict`.

        Example:
            assert dataset.resized((96, 128))[0]["x"].shape == (96, 128, 3)
        """
        return Resized(self, size)

    def sized_like(self, columns: Mapping[str, Column]) -> Source:
        own, wanted = self.columns.get("x"), columns.get("x")
        kind = (self.features or {}).get("kind")
        if own is None or wanted is None or wanted.is_ragged or kind not in _SIZED_KINDS:
            return self
        if "masks" in (self.features or {}):  # They go through windows instead.
            return self
        if len(own.shape) != len(wanted.shape) or own.shape[-3:-1] == wanted.shape[-3:-1]:
            return self
        return _SizedAfterAugmenting(self, wanted.shape[-3:-1])

    def _own_rows(self) -> np.ndarray:
        """The examples that may be validated on: all but those that `combine` has added."""
        parent = getattr(self, "parent", None)
        is_view = isinstance(parent, IndexedSource) and len(parent) == len(self)
        return parent._own_rows() if parent is not None and is_view else np.arange(len(self))

    def _with_extra(
        self, own: np.ndarray, train: "Subset", validation: "Subset"
    ) -> tuple["Subset", "Subset"]:
        """`train` and `validation` divide the examples `own`."""
        extra = np.setdiff1d(np.arange(len(self)), own)
        return self.subset(np.append(own[train.indices], extra)), self.subset(
            own[validation.indices]
        )

    def _strata(self) -> np.ndarray:
        y, task = self.columns.get("y"), (self.features or {}).get("task")
        if task == "segmentation" and "marked" in self.columns:
            return strata_of(self.read(np.arange(len(self)), ["marked"])["marked"], None)
        is_label = y and len(y.shape) < 2 and 0 <= math.prod(y.shape) <= _MOST_LABEL_VALUES
        if is_label and task != "span":
            return strata_of(self.read(np.arange(len(self)), ["y"])["y"], task)
        return np.zeros(len(self), np.int64)

    def _group_of_each(self) -> np.ndarray:
        everything = np.arange(len(self))
        return self.read(everything, ["group"])["group"] if "group" in self.columns else everything


class Subset(IndexedSource):
    """Some examples of another source."""

    def __init__(self, parent: IndexedSource, indices: Sequence[int] | np.ndarray) -> None:
        self.parent, self.indices = parent, _checked_indices(indices, len(parent))
        self.columns, self.classes, self.features = parent.columns, parent.classes, parent.features

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"<{len(self):,} examples of {self.parent!r}>"

    @functools.cached_property
    def ids(self) -> list[str] | None:
        ids = getattr(self.parent, "ids", None)
        return None if ids is None else [ids[index] for index in self.indices]

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        self.parent.read_into(self.indices[indices], out)

    def stored_examples(
        self, indices: np.ndarray, to_crop: bool = False
    ) -> Iterator[StoredExample]:
        return self.parent.stored_examples(self.indices[indices], to_crop)

    def _stored_inputs(self, indices: np.ndarray, others: Arrays, to_crop: bool) -> list[Any]:
        return self.parent._stored_inputs(self.indices[indices], others, to_crop)

    def decode(self, example: StoredExample) -> Arrays:
        return self.parent.decode(example)

    def _in_bytes(self) -> tuple[IndexedSource, Arrays]:
        parent, pairs = self.parent._in_bytes()
        return Subset(parent, self.indices) if pairs else self, pairs

    def _own_rows(self) -> np.ndarray:
        return np.flatnonzero(np.isin(self.indices, self.parent._own_rows()))

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.parent.fingerprint().encode() + self.indices.tobytes())


class Resized(IndexedSource):
    """The images or clips `x` of another source at one size."""

    def __init__(self, parent: IndexedSource, size: int | str | Sequence[int]) -> None:
        height, width = read_size(size)
        self.parent, self.size, self.classes = parent, (height, width), parent.classes
        x, kind = parent.columns.get("x"), (parent.features or {}).get("kind", "image")
        if x is None or len(x.shape) not in (3, 4) or kind not in _SIZED_KINDS:
            raise TpufitError(
                "bad-argument",
                f"Only images and clips can be resized as they are read, but x is {x}.",
                f"Pass {option('size')} to pack instead.",
            )
        shape = (*x.shape[:-3], height, width, x.shape[-1])
        self.columns = parent.columns | {"x": Column(shape, x.dtype)}
        self.features = parent.features and parent.features | {"size": [height, width]}
        self._has_masks = "masks" in (self.features or {}) and "y" in self.columns
        if self._has_masks:
            y = self.columns["y"]
            self.columns["y"] = Column((height, width, *y.shape[2:]), y.dtype)

    def __len__(self) -> int:
        return len(self.parent)

    def __repr__(self) -> str:
        return f"{self.parent!r}.resized({self.size})"

    @property
    def ids(self) -> list[str] | None:
        return getattr(self.parent, "ids", None)

    @property
    def splits(self) -> dict[str, "Resized"]:
        splits = getattr(self.parent, "splits", {})
        return {name: split.resized(self.size) for name, split in splits.items()}

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        if "x" not in out and not (self._has_masks and "y" in out):
            self.parent.read_into(indices, out)
            return
        if not self._has_masks:
            inputs = self._stored_inputs(indices, _without_x(out), to_crop=False)
            for row, x in enumerate(inputs):
                out["x"][row] = x.shared(self.size) if type(x) is KeptImage else self._sized(x)
            return
        for row, example in enumerate(map(self.decode, self.stored_examples(indices))):
            for name, target in out.items():
                target[row] = example[name]

    def stored_examples(
        self, indices: np.ndarray, to_crop: bool = False
    ) -> Iterator[StoredExample]:
        return self.parent.stored_examples(indices, to_crop)

    def _stored_inputs(self, indices: np.ndarray, others: Arrays, to_crop: bool) -> list[Any]:
        return self.parent._stored_inputs(indices, others, to_crop)

    def decode(self, example: StoredExample) -> Arrays:
        if self._has_masks:
            example = example | {"y": resize_mask(np.asarray(example["y"]), self.size)}
        return decoded(example | {"x": self._sized(example["x"])})

    def _sized(self, x: Any) -> np.ndarray:
        if isinstance(x, EncodedImage | KeptImage):
            return x.decode(self.size)
        return map_planes(functools.partial(resize_image, size=self.size), x, x.ndim - 1)

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(f"{self.parent.fingerprint()} {self.size}".encode())


def _keeping(fill: Callable[..., None], *arguments: Any) -> None:
    with keeping():
        fill(*arguments)


def _without_x(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name != "x"}


def _batchable(columns: dict[str, Column]) -> dict[str, Column]:
    for name, column in columns.items():
        if column.is_ragged:
            shape = ", ".join("?" if size < 0 else str(size) for size in column.shape)
            raise TpufitError(
                "ragged-data",
                f"A batch needs one shape, but {name} differs between examples: ({shape}).",
                f"Pass {option('size')} to pack, read through dataset.resized((224, 224)), "
                "or augment with tpufit.augment.RandomResizedCrop or RandomCrop.",
            )
    return columns


def _checked_indices(indices: Sequence[int] | np.ndarray, length: int) -> np.ndarray:
    chosen = np.asarray(indices)
    is_list_of_indices = chosen.ndim == 1 and chosen.size > 0 and chosen.dtype.kind in "iu"
    if not is_list_of_indices or chosen.min() < 0 or chosen.max() >= length:
        raise bad_argument(
            "indices", chosen, f"Pass at least one whole number, each from 0 to {length - 1}."
        )
    return chosen.astype(np.int64)


class _SizedAfterAugmenting(Resized):
    """Resized only where no augmentation sets the size, which must see what it saw before."""

    def _to_augment(self, augment: Augment, indices: np.ndarray) -> Iterator[StoredExample]:
        return self.parent._to_augment(augment, indices)

    def _filling(self, seed: int, augment: Augment | None) -> tuple[Fill, dict[str, Column]]:
        fill = super()._filling if augment is None else self.parent._filling
        return fill(seed, augment)
