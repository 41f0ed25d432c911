"""Several datasets as one. Only the first is ever split, so the others always stay in training."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpufit.columns import ROLES, Arrays, Column, convert, describe_columns, role_of, with_roles
from tpufit.console import say
from tpufit.data.dataset import Dataset
from tpufit.data.indexed import IndexedSource, Resized, Subset
from tpufit.data.relabelling import Relabelling, has_indices, is_mask
from tpufit.data.source import Source, StoredExample
from tpufit.data.splits import FOLD_COLUMN
from tpufit.data.table_layouts import with_columns_like
from tpufit.errors import TpufitError, bad_argument, names_flags, option, quoted
from tpufit.features.table_columns import column_specs
from tpufit.findings import counted
from tpufit.store.manifest import digest

# Entries of a feature spec that say where things were found, and not what became of them.
_NO_BEARING = {"version", "task", "targets", "id_column", "formats", "text_columns", "tokenizer"}
# Sound is stored whole, and cut into the first dataset's windows as it is read.
_NO_BEARING |= {"window_samples", "dtype"}
# A table's columns are laid out as the first dataset's, and then their shapes tell. Masks too.
_NO_BEARING |= {"table", "masks"}
_PACK_OPTIONS = ("size", "window", "channels", "frames", "tokenizer", "length", "sample_rate")
_MOST_COMPARED = 32


def lists_datasets(data: Any) -> bool:
    """Whether `data` is a list of datasets or their paths, and not one of arrays or examples."""
    kinds = IndexedSource | str | os.PathLike
    if (
        not isinstance(data, list | tuple)
        or not data
        or not all(isinstance(d, kinds) for d in data)
    ):
        return False
    return (
        isinstance(data[0], IndexedSource) or str(data[0])[:5] == "gs://" or Path(data[0]).is_dir()
    )


def combine(first: Any, *extra: Any) -> IndexedSource:
    """One dataset of all the examples, such as labelled ones, pseudo-labels and outside data.

    Classes are matched by name to those of `first`. If any labels are soft, all become rows of
    probabilities. `split` and `folds` divide `first` as they would by itself, and add the `extra`
    datasets to each training part.

    Example:
        dataset = tpufit.Dataset("packed")
        both = tpufit.combine(dataset.subset(range(10)), dataset.subset(range(10, 20)))
        train, validation = both.split(0.2)

    Args:
        first, extra: Packed datasets, parts of them, or their paths.
    """
    parts = [
        Dataset(each) if isinstance(each, str | os.PathLike) else each for each in (first, *extra)
    ]
    for part in parts:
        if not isinstance(part, IndexedSource):
            raise bad_argument("A dataset", part, "Pack it first, with tpufit.pack(data, folder).")
    if not extra:
        return parts[0]
    seen: dict[str, IndexedSource] = {}
    for part in parts:
        if (twin := seen.get(fingerprint := part.fingerprint())) is not None:
            message = f"{_name(part)} has the same examples as {_name(twin)}."
            raise TpufitError("bad-argument", message, "Name each dataset once.")
        seen[fingerprint] = part
    parts[1:] = [with_columns_like(part, parts[0]) for part in parts[1:]]
    for part in parts[1:]:
        _require_same_inputs(parts[0], part)
    combined = Combined(parts, parts[0])
    sizes = ", ".join(f"{len(part):,} of {_name(part)}" for part in parts[1:])
    say(f"Extra data, which is never validated on: {sizes}.")
    for part in parts[1:]:
        _warn_of_copies(parts[0], part)
        if splits := list(getattr(part, "splits", ())):
            say(f"  The {' and '.join(splits)} examples of {_name(part)} are not used.")
    return combined


def labelled_like(source: Source, like: Source) -> Source:
    """`source` with its classes as rows, where the training data `like` has soft labels."""
    if not isinstance(source, IndexedSource) or not all("y" in s.columns for s in (source, like)):
        return source
    y, origin = like.columns["y"], like
    while hasattr(origin, "parent"):
        origin = origin.parent
    is_soft = y.shape == (len(like.classes or ()),) or (isinstance(origin, Combined) and y.shape)
    if is_soft and has_indices(source) and not has_indices(like):
        return Combined([source], like)
    return source


def fingerprint_alone(source: Source) -> str | None:
    """What a validation part's fingerprint would be, had no dataset been joined to its own."""

    def alone(part: Any) -> Any:
        if isinstance(part, Combined):
            return alone(part.parts[0])
        if isinstance(part, Resized):
            return Resized(alone(part.parent), part.size)
        if not isinstance(part, Subset):
            return part
        parent = alone(part.parent)
        if part.indices.max(initial=0) >= len(parent):
            return part
        is_whole = np.array_equal(part.indices, np.arange(len(parent)))
        return parent if is_whole else Subset(parent, part.indices)

    return alone(source).fingerprint()


class Combined(IndexedSource):
    """`parts` one after another, with the inputs of the first and the classes of `labels`."""

    def __init__(self, parts: Sequence[IndexedSource], labels: Source) -> None:
        first, self.parts = parts[0], tuple(parts)
        self.classes, self.features = labels.classes, first.features
        self._starts = np.cumsum([0, *map(len, parts)])
        self._relabellings = [Relabelling.between(part, labels, _name(part)) for part in parts]
        self.columns = dict(first.columns)
        for part, relabelling in zip(parts, self._relabellings, strict=True):
            if relabelling is None:
                _require_same_labels(labels, part)
            elif not (relabelling.are_indices and has_indices(labels)) and not is_mask(labels):
                self.columns["y"] = Column((relabelling.width,), "float32")
            if "sample_weight" in part.columns:
                self.columns["sample_weight"] = Column(
                    part.columns["sample_weight"].shape, "float32"
                )
        for number, part in enumerate(parts):
            # Labels with no names were like the first part's, which may since have become rows.
            if not self._relabellings[number] and self.columns.get("y") != first.columns.get("y"):
                width = self.columns["y"].shape[0]
                self._relabellings[number] = Relabelling((*range(width),), width, has_indices(part))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"tpufit.combine({', '.join(map(repr, self.parts))})"

    @functools.cached_property
    def ids(self) -> list[str] | None:
        if getattr(self.parts[0], "ids", None) is None:
            return None
        return [n for part in self.parts for n in getattr(part, "ids", None) or [""] * len(part)]

    @property
    def splits(self) -> dict[str, Any]:
        splits = getattr(self.parts[0], "splits", {})
        return {name: labelled_like(split, self) for name, split in splits.items()}

    def _own_rows(self) -> np.ndarray:
        return self.parts[0]._own_rows()

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self.parts])

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        for number, rows, own in self._by_part(indices):
            part = self.parts[number]
            stored = [name for name in out if self._takes(number, name)]
            arrays = self._conformed(
                number, part.read(own, stored) if stored else {}, out, len(own)
            )
            for name, target in out.items():
                target[rows] = arrays[name]

    def stored_examples(
        self, indices: np.ndarray, to_crop: bool = False
    ) -> Iterator[StoredExample]:
        streams = {n: self._examples(n, own, to_crop) for n, _, own in self._by_part(indices)}
        return (next(streams[number]) for number in self._part_of(indices).tolist())

    def _stored_inputs(self, indices: np.ndarray, others: Arrays, to_crop: bool) -> list[Any]:
        if not all(map(_decodes_plainly, self.parts)):
            return super()._stored_inputs(indices, others, to_crop)
        self.read_into(indices, others)
        inputs = {
            number: iter(self.parts[number]._stored_inputs(own, {}, to_crop))
            for number, _, own in self._by_part(indices)
        }
        return [next(inputs[number]) for number in self._part_of(indices).tolist()]

    def _examples(self, number: int, indices: np.ndarray, to_crop: bool) -> Iterator[StoredExample]:
        part = self.parts[number]
        # `decode` is not told which part an example is from, so a part's own way comes first.
        is_plain = _decodes_plainly(part)
        others = [name for name in self.columns if name == "y" or not self._takes(number, name)]
        others += {"sample_weight"} & self.columns.keys()
        for example in part.stored_examples(indices, to_crop and is_plain):
            example = example if is_plain else part.decode(example)
            batch = {n: np.asarray(example[n])[None] for n in others if self._takes(number, n)}
            changed = {n: a[0] for n, a in self._conformed(number, batch, others, 1).items()}
            yield {
                name: changed[name] if name in changed else example[name] for name in self.columns
            }

    def _takes(self, number: int, name: str) -> bool:
        """Groups and folds have a meaning only within the first part."""
        own = self.parts[number].columns.get(name)
        if own is None or not number or role_of(name) in ROLES:
            return own is not None
        return name not in ("group", FOLD_COLUMN) and own == self.columns[name]

    def _conformed(self, number: int, arrays: Arrays, names: Any, count: int) -> Arrays:
        conformed = {}
        for name in names:
            column = self.columns[name]
            if name not in arrays:
                filler = 1 if name == "sample_weight" else -1
                shape = (count, *(max(size, 0) for size in column.shape))
                conformed[name] = np.full(shape, filler).astype(column.dtype)
            elif name == "y" and (relabelling := self._relabellings[number]):
                conformed[name] = relabelling.to(column, arrays[name])
            else:
                conformed[name] = convert(name, arrays[name], column.dtype)
        return conformed

    def _part_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, indices, side="right") - 1

    def _by_part(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each part that is asked for, its places among `indices`, and its own indices."""
        numbers = self._part_of(indices)
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            yield number, rows, indices[rows] - self._starts[number]


def _decodes_plainly(source: IndexedSource) -> bool:
    while isinstance(source, Subset):
        source = source.parent
    return type(source).decode is IndexedSource.decode


def _name(source: Any) -> str:
    while not hasattr(source, "path") and hasattr(source, "parent"):
        source = source.parent
    return str(getattr(source, "path", source))


def _require_same_labels(first: Source, other: IndexedSource) -> None:
    """For labels that have no names to go by, such as masks, spans and plain arrays."""
    own, wanted = (with_roles(source.columns, "y") for source in (other, first))
    if not own:
        raise TpufitError(
            "bad-data",
            f"{_name(other)} has no labels.",
            f"Pack it with {option('labels')}, such as the table that predict writes with "
            f"{option('probabilities')}.",
        )

    def form(columns: dict[str, Column]) -> Any:
        return {n: (c.shape, np.dtype(c.dtype).kind == "f") for n, c in columns.items()}

    if form(own) != form(wanted) or other.classes != first.classes:
        raise TpufitError(
            "input-mismatch",
            f"{_name(other)} has the labels {describe_columns(own)} and the classes "
            f"{other.classes!s:.200}; the first dataset has {describe_columns(wanted) or 'none'} "
            f"and {first.classes!s:.200}.",
            "Pack both with labels of one form.",
        )


def _require_same_inputs(first: IndexedSource, other: IndexedSource) -> None:
    """A bundle reads files as the first dataset did, so the model must learn from nothing else."""
    spec, own = first.features or {}, other.features or {}
    wanted, columns = (with_roles(source.columns, "x") for source in (first, other))
    keys = sorted((spec.keys() | own.keys()) - _NO_BEARING) if spec and own else []
    differing = [key for key in keys if spec.get(key) != own.get(key)]
    if wanted == columns and not any(column.is_ragged for column in wanted.values()):
        differing = [key for key in differing if key != "size"]  # One had that size already.

    def fits(name: str) -> bool:
        a, b = wanted[name], columns[name]
        sizes = zip(a.shape, b.shape, strict=False)
        is_alike = len(a.shape) == len(b.shape) and all(x in (y, -1) for x, y in sizes)
        # Scans keep their units in any type, whereas bytes beside floats are on another scale.
        is_same_scale = np.dtype(a.dtype).kind == np.dtype(b.dtype).kind
        return is_alike and (is_same_scale or ("dtype" in spec and np.can_cast(b.dtype, a.dtype)))

    if not differing and wanted.keys() == columns.keys() and all(map(fits, wanted)):
        return
    seen = (
        f"the inputs {describe_columns(columns)}, and {_name(first)} has {describe_columns(wanted)}"
    )
    if differing:
        key = "kind" if "kind" in differing else differing[0].removesuffix("_json")
        key = "tokenizer" if "tokenizer_json" in differing else key
        seen = f"the {key} {own.get(key)!s:.100}, and {_name(first)} has {spec.get(key)!s:.100}"
    fix = "Only data of one kind and shape trains together."
    if spec.get("kind", "array") == own.get("kind") != "array":
        settings = _pack_settings(first)
        fix = f"Pack it again with {', '.join(settings) or 'no size or window'}."
        if names_flags():
            fix = (
                "Pack it again from its raw data, and with its labels as before:\n"
                f"  tpufit pack RAW_DATA {' '.join([quoted(_name(other)), *settings])} --overwrite"
            )
    raise TpufitError("input-mismatch", f"{_name(other)} has {seen}.", fix)


def _pack_settings(dataset: IndexedSource) -> list[str]:
    spec, x = dict(dataset.features or {}), dataset.columns.get("x")
    if not spec.get("size") and x and not x.is_ragged:
        sides = {"image": x.shape[:2], "volume": x.shape[:3], "video": x.shape[1:3]}
        spec["size"] = list(sides.get(spec["kind"], ()))
    separators = {"size": "x", "window": ":", "channels": ","}
    spec["columns"] = [column["name"] for column in column_specs(spec)]
    separators["columns"] = ","
    return [
        option(key, separators[key].join(map(str, value)) if isinstance(value, list) else value)
        for key in (*_PACK_OPTIONS, "columns")
        if (value := spec.get(key))
    ]


def _warn_of_copies(first: IndexedSource, other: IndexedSource) -> None:
    """Ids alone prove nothing, since training and test files are often both numbered from 1."""
    places = {name: index for index, name in enumerate(getattr(first, "ids", None) or ())}
    ids = getattr(other, "ids", None) or ()
    shared = [(places[name], index, name) for index, name in enumerate(ids) if name in places]
    sample = shared[:: len(shared) // _MOST_COMPARED + 1]

    def is_copy(here: int, there: int) -> bool:
        a, b = with_roles(first[here], "x"), other[there]
        return all(np.array_equal(a[name], b[name]) for name in a)

    if copies := [name for here, there, name in sample if is_copy(here, there)]:
        say(
            f"Warning: {_name(other)} shares {counted(shared, 'id')} with {_name(first)}, and "
            f"{len(copies)} of the {len(sample)} compared are the same example, such as "
            f"{copies[0]}. Validation scores will be too high: leave those out of {_name(other)}."
        )
