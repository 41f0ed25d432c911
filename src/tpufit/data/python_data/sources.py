"""Sources over Python code: indexables of single examples, and streams read pass by pass."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import xxhash

from tpufit.columns import Arrays, Column, describe_columns
from tpufit.console import Progress, format_seconds, say
from tpufit.data.augmentations import augmented, put_row
from tpufit.data.fused import FusedSteps
from tpufit.data.indexed import IndexedSource
from tpufit.data.loader import Fill
from tpufit.data.order import example_rng
from tpufit.data.python_data.padding import Padding, has_spans, padded_by_collator
from tpufit.data.python_data.readers import Indexed, Items, OneShot, Reader
from tpufit.data.python_data.schema import (
    Buckets,
    FirstItems,
    Schema,
    as_chunk,
    gives_batches,
    item_digest,
    rows_of,
    take_sample,
)
from tpufit.data.source import Augment, Batch, BatchLayout, Position, Source, original_of
from tpufit.errors import TpufitError, bad_argument, check_choice, check_count

_HASHED_EXAMPLES = 256

_Group = list[Arrays]
_Groups = Iterator[tuple[_Group, bool]]


@dataclass(frozen=True, eq=False)
class PythonData:
    """A Python source with options, for use wherever the source itself is accepted.

    Example:
        def sentences():
            for length in (12, 70, 300):
                yield np.ones(length, "int32"), length % 2

        job = tpufit.Job(model=build, data=tpufit.PythonData(sentences, buckets=[64, 128, 384]))

    Attributes:
        source: A generator function, a PyDataset, a tf.data or torch dataset, or any indexable.
        batched: Whether it gives batches or single examples. None goes by its type and shapes.
        buckets: The lengths that sequences are padded to. By default, powers of two from 32.
        workers: How many threads may index it at once. By default one, or a PyDataset's own.
        inputs: How many leading parts of a tuple are inputs. The others are the labels.
        pad: What to pad the tokens with, or a value for each of some columns, as in
            `{"input_ids": 1, "labels": -100}`. By default zero, and for a PyTorch model the
            values of its tokenizer and its loss.
        pad_side: "right" or "left". By default right, or for a PyTorch model the tokenizer's.
    """

    source: Any
    _: KW_ONLY
    batched: bool | None = None
    buckets: Sequence[int] | None = None
    workers: int | None = None
    inputs: int | None = None
    pad: float | Mapping[str, float] | None = None
    pad_side: str | None = None

    def __post_init__(self) -> None:
        if self.inputs is not None:
            check_count("inputs", self.inputs)
        if self.pad_side is not None:
            check_choice("pad_side", self.pad_side, ("right", "left"))
        values = self.pad.values() if isinstance(self.pad, Mapping) else [self.pad or 0]
        if not all(isinstance(value, Real) for value in values):
            raise bad_argument("pad", self.pad, 'Pass a number, or a dict such as {"x": 1}.')
        if not isinstance(self.batched, bool | None):
            raise bad_argument("batched", self.batched, "Pass True, False or None.")
        if self.workers is not None:
            check_count("workers", self.workers)
        if self.buckets is not None:
            given = self.buckets if isinstance(self.buckets, Iterable) else [self.buckets]
            lengths = sorted({check_count("A bucket", length) for length in given})
            if not lengths:
                raise TpufitError(
                    "bad-argument", "buckets is empty.", "Pass lengths, such as [64, 128, 384]."
                )
            object.__setattr__(self, "buckets", tuple(lengths))


@dataclass(frozen=True)
class SourceProfile:
    """What the first items of a source show."""

    sample: FirstItems
    chunks: list[Arrays]
    schema: Schema
    batched: bool

    @classmethod
    def of(
        cls, reader: Reader, options: PythonData, like: Source | None, is_draft: bool = False
    ) -> Self:
        known, needs = like.columns if like is not None else {}, reader.layout.needs
        sample = take_sample(reader, is_draft)
        batched = options.batched
        if batched is None:
            batched = gives_batches(reader, sample.items, known)
        places = [reader.where(number) for number in range(len(sample.items))]
        chunks = [as_chunk(i, batched, w) for i, w in zip(sample.items, places, strict=True)]
        inherited = like.profile.schema.buckets if isinstance(like, PythonSource) else None
        longest = needs.longest if needs else None
        may_vary = padded_by_collator(reader.source, chunks[0]) if needs else ()
        schema = Schema.of(chunks, options.buckets, known, inherited, longest, may_vary)
        padding = Padding.for_torch(schema.columns, reader.source, needs) if needs else Padding()
        if isinstance(original := original_of(like), PythonSource):
            trained = original.profile.schema.padding
            padding = Padding({**padding.values, **trained.values}, trained.side)
        if not is_draft:
            padding = padding.overruled(options.pad, options.pad_side, schema.columns)
        schema = dataclasses.replace(schema, padding=padding)
        chunks = [schema.conform(c, w) for c, w in zip(chunks, places, strict=True)]
        if not any(map(rows_of, chunks)):
            raise TpufitError(
                "no-examples",
                f"The batches of {reader.name} are empty.",
                "Check the paths and filters that it uses.",
            )
        return cls(sample, chunks, schema, batched)


class PythonSource(Source):
    """A source that runs the user's code."""

    def __init__(self, reader: Reader, profile: SourceProfile) -> None:
        self.reader, self.profile = reader, profile
        self.columns, self.endless = profile.schema.columns, reader.endless
        self.batch_size = max(map(rows_of, profile.chunks)) if profile.batched else None
        self._needs = reader.layout.needs
        self.resume_caveat = self._resume_caveat()
        holder = reader.source
        # A loader or a subset hides its dataset's classes.
        while self._needs and not hasattr(holder, "classes") and hasattr(holder, "dataset"):
            holder = holder.dataset
        classes = getattr(holder, "classes", None)
        # torchvision lists the class names here, and Keras's image iterators each file's label.
        is_names = isinstance(classes, list | tuple) and all(type(c) is str for c in classes)
        if classes is not None and is_names and len(set(classes)) == len(classes):
            self.classes = tuple(classes) or None

    def fingerprint(self) -> str:
        """Of the size alone. No sample can prove that nothing in the content is random."""
        return xxhash.xxh3_64_hexdigest(f"python {self.reader.length}".encode())

    def first(self, count: int) -> Arrays:
        chunks = [chunk for chunk in self.profile.chunks if rows_of(chunk)][:count]
        return {name: rows[:count] for name, rows in self.profile.schema.join(chunks).items()}

    def describe(self, padding: bool = True) -> str:
        """How the source was understood, and if wanted how its batches are padded."""
        reader, schema = self.reader, self.profile.schema
        count = "endless " if self.endless else f"{reader.length:,} " if reader.length else ""
        kind = f"batches of {self.batch_size} examples" if self.batch_size else "single examples"
        lines = [f"Reading {count}{kind} from {reader.name}: {describe_columns(self.columns)}"]
        if padding and schema.is_ragged:
            lines.append(
                f"Lengths vary, so each batch is padded {schema.padding.describe(self.columns)} "
                f"to {schema.buckets}; each of these compiles once. Let the model mask the padding"
                + (
                    ". tpufit.PythonData(source, pad=...) sets other values."
                    if self._needs
                    else ", as with mask_zero=True."
                )
            )
        if padding and schema.is_ragged and has_spans(self.columns):
            lines.append(
                "A loss over positions counts padding as wrong answers, so it is higher than at "
                'the collator\'s lengths. With padding="max_length" there, the two are equal.'
            )
        if self._has_uneven_batches:
            lines.append(
                "Its batches differ in size, and each size would compile again, "
                "so their rows are regrouped in order."
            )
        if isinstance(reader, OneShot) and not self.endless:
            lines.append(
                "It can run only once, so later passes replay it from memory, unchanged. "
                "Pass the function that makes it to get a fresh pass each time."
            )
        return "\n  ".join(lines)

    @property
    def _has_uneven_batches(self) -> bool:
        sizes = {rows_of(chunk) for chunk in self.profile.chunks[:-1]}
        return bool(self._needs and self.batch_size and sizes - {self.batch_size})

    def describe_speed(self) -> str | None:
        """A warning if the first items came slowly."""
        sample, rows = self.profile.sample, sum(map(rows_of, self.profile.chunks))
        if not sample.is_slow:
            return None
        return (
            f"The first {rows:,} examples of {self.reader.name} took "
            f"{format_seconds(sample.seconds)}: {rows / sample.seconds:,.1f} examples/s. If it "
            'stays that slow, the devices will wait for it. Job(cache="folder") reads it only once.'
        )

    def _resume_caveat(self) -> str | None:
        name = self.reader.name
        if self.profile.sample.is_unrepeatable:
            return (
                f"Resume cannot be exact: {name} draws random numbers of its own. A resumed run "
                "keeps its weights, optimizer and step, but sees other examples. For exact resume, "
                "leave shuffling to tpufit and pass augmentation as Job(augment=...)."
            )
        if self.reader.seeding is not None and not isinstance(self.reader, Indexed):
            return (
                f"Anything random in {name} follows from the job's seed. To resume, it is "
                "read again from the start of the pass up to the step reached."
            )
        if not isinstance(self.reader, Indexed):
            return (
                f"Resume is exact only if {name} repeats itself in a new process, and it reads it "
                'again up to the step reached. Job(cache="folder") makes it exact and immediate.'
            )
        if self.profile.batched:
            return (
                f"Resume is exact only if {name} gives the same batches in a new process, "
                "which an unseeded shuffle in on_epoch_end does not."
            )
        return None


class IndexableSource(PythonSource, IndexedSource):
    """Shuffled, resumed and divided among hosts exactly as arrays are."""

    def __init__(self, reader: Indexed, profile: SourceProfile) -> None:
        super().__init__(reader, profile)
        self._indexed = reader

    def __len__(self) -> int:
        return self.reader.length or 0

    def read_into(self, indices: np.ndarray, out: Arrays) -> None:
        self._fill(indices, indices, out)

    def _filling(self, seed: int, augment: Augment | None) -> tuple[Fill, dict[str, Column]]:
        self.reader.seed = seed
        return super()._filling(seed, augment)

    def _fill(self, indices: np.ndarray, positions: np.ndarray, out: Arrays) -> None:
        turns = positions if self.reader.seeding else indices
        # Padding repeats indices, and the source may be slow.
        for turn, index in dict(zip(turns.tolist(), indices.tolist(), strict=True)).items():
            chunk, rows = self._chunk(index, turn), turns == turn
            for name, target in out.items():
                target[rows] = chunk[name]

    def _fused(self, augment: Augment) -> FusedSteps | None:
        return super()._fused(augment) if self.reader.seeding is None else None

    def _fill_augmented(
        self, augment: Augment, seed: int, indices: np.ndarray, positions: np.ndarray, out: Arrays
    ) -> None:
        if self.reader.seeding is None:
            return super()._fill_augmented(augment, seed, indices, positions, out)
        for row, (index, turn) in enumerate(zip(indices.tolist(), positions.tolist(), strict=True)):
            example = {name: array[0] for name, array in self._chunk(index, turn).items()}
            put_row(augmented(augment, example, example_rng(seed, turn)), out, row, index)
        return None

    def _chunk(self, index: int, turn: int) -> Arrays:
        where = self.reader.where(index)
        chunk = as_chunk(self._indexed.item(index, turn), False, where)
        return self.profile.schema.conform(chunk, where)

    def fingerprint(self) -> str:
        if type(self.reader.source) is not list:
            return super().fingerprint()
        # A plain list runs no code, so its content can be relied on.
        indices = range(0, len(self), len(self) // _HASHED_EXAMPLES + 1)
        digests = "".join(item_digest(self._indexed.item(index)) for index in indices)
        return xxhash.xxh3_64_hexdigest(digests.encode())


def regroup(
    chunks: Iterable[Arrays], size: int, *, skip: int = 0, look_ahead: bool = False
) -> Iterator[tuple[_Group, bool]]:
    """Groups of `size` rows after the first `skip` rows, and whether each is known to be the last.

    Only the last can be short. With `look_ahead`, a full group waits for one more row, so that
    the last is always known.
    """
    group: _Group = []
    room = size
    for chunk in chunks:
        rows = rows_of(chunk)
        start = min(skip, rows)
        skip -= start
        while start < rows:
            if room == 0:
                yield group, False
                group, room = [], size
            count = min(room, rows - start)
            group.append({name: array[start : start + count] for name, array in chunk.items()})
            start, room = start + count, room - count
        if room == 0 and not look_ahead:
            yield group, False
            group, room = [], size
    if group:
        yield group, True


class StreamSource(PythonSource):
    """No batch spans two passes. In training, a short last batch repeats its rows to be full.

    For a PyTorch model, the source's own last batch stays short.
    """

    _fixed_lengths: dict[str, int] | None = None

    @property
    def examples(self) -> int | None:
        return None if self.profile.batched else self.reader.length

    def steps_in_pass(self, batch_size: int) -> int | None:
        if batch_size == self.batch_size and not self._has_uneven_batches:
            return self.reader.length
        return super().steps_in_pass(batch_size)

    def in_order(self, layout: BatchLayout) -> Iterator[Batch]:
        self.require_end()
        for group, _ in self._groups(self.reader.items(), layout.size):
            yield self._batch(group, layout)

    def shuffled(
        self, layout: BatchLayout, seed: int, start_step: int = 0, augment: Augment | None = None
    ) -> Iterator[Batch]:
        if steps := self.steps_in_pass(layout.size):
            groups = self._passes(layout.size, seed, *divmod(start_step, steps))
        elif self.endless and isinstance(self.reader, Indexed):
            groups = self._passes(layout.size, seed, 0, start_step)
        else:
            # Where the data cannot be the same anyway, reading up to the step is time wasted.
            groups = self._after(
                layout.size, seed, 0 if self.profile.sample.is_unrepeatable else start_step
            )
        return self._training_batches(groups, layout, seed, start_step, augment)

    def by_pass(
        self, layout: BatchLayout, seed: int, start: Position, augment: Augment | None = None
    ) -> Iterator[Batch]:
        groups = self._passes(layout.size, seed, start.epoch, start.step_in_epoch, look_ahead=True)
        return self._training_batches(groups, layout, seed, start.step, augment)

    def with_fixed_shapes(self) -> Source:
        self.require_end()
        schema = self.profile.schema
        if not schema.is_ragged:
            return self
        lengths = {name: c.shape[0] for name, c in self.columns.items() if c.bucketed}
        if not schema.buckets.chosen:
            lengths = dict.fromkeys(lengths, 1)
            with Progress("Finding the longest example", self.examples, "examples") as progress:
                for chunk in self._chunks(self.reader.items()):
                    lengths = {name: max(n, chunk[name].shape[1]) for name, n in lengths.items()}
                    progress.advance(rows_of(chunk))
        fixed = copy.copy(self)
        fixed._fixed_lengths = lengths
        fixed.columns = self.columns | {
            name: Column((length, *self.columns[name].shape[1:]), self.columns[name].dtype)
            for name, length in lengths.items()
        }
        # A random source may yet give something longer, which has to be refused by name.
        limit = Buckets(tuple(sorted(set(lengths.values()))), chosen=True)
        fixed.profile = dataclasses.replace(
            self.profile, schema=dataclasses.replace(schema, buckets=limit)
        )
        return fixed

    def require_end(self) -> None:
        if self.endless:
            raise TpufitError(
                "endless-data",
                f"Validating, predicting and packing read every example, "
                f"but {self.reader.name} never ends.",
                "Make it stop after one pass: remove its `while True` or `.repeat()`.",
            )

    def _chunks(self, items: Items) -> Iterator[Arrays]:
        for number, item in items:
            where = self.reader.where(number)
            yield self.profile.schema.conform(as_chunk(item, self.profile.batched, where), where)

    def _groups(self, items: Items, size: int, skip: int = 0, look_ahead: bool = False) -> _Groups:
        is_empty = True
        for group in regroup(self._chunks(items), size, skip=skip, look_ahead=look_ahead):
            is_empty = False
            yield group
        if is_empty and not skip:
            raise TpufitError(
                "no-examples",
                f"Nothing came out of {self.reader.name} when it was started again.",
                "Make it open its files and create its iterators afresh for each pass.",
            )

    def _passes(
        self, size: int, seed: int, first_pass: int, skip_steps: int, look_ahead: bool = False
    ) -> _Groups:
        """Pass after pass, from step `skip_steps` of `first_pass`."""
        reader, skip = self.reader, skip_steps * size
        reader.seed = seed
        if isinstance(reader, Indexed):
            reader.catch_up(first_pass)
        elif skip:
            self._announce_replay(skip_steps)
        for number in itertools.count(first_pass):
            if isinstance(reader, Indexed):
                skipped_items, skip = divmod(skip, self.batch_size or 1)
                items = reader.shuffled_items(seed, number, skipped_items, self.profile.batched)
            else:
                items = reader.items(number)
            yield from self._groups(items, size, skip, look_ahead)
            skip = 0

    def _after(self, size: int, seed: int, steps: int) -> _Groups:
        """Like `_passes`, where only reaching the end of a pass tells how long one is."""
        groups = self._passes(size, seed, 0, 0, look_ahead=steps > 0)
        if steps:
            self._announce_replay(steps)
        for taken, (_, is_last) in enumerate(itertools.islice(groups, steps), 1):
            if is_last:
                groups = self._passes(size, seed, *divmod(steps, taken))
                break
        yield from groups

    def _announce_replay(self, steps: int) -> None:
        say(f"Reading {self.reader.name} again, to skip the {steps:,} batches already trained on")

    def _training_batches(
        self, groups: _Groups, layout: BatchLayout, seed: int, step: int, augment: Augment | None
    ) -> Iterator[Batch]:
        for number, (group, is_last) in enumerate(groups, step):
            arrays, rows, *_ = self._batch(group, layout)
            if augment is not None:
                positions = number * layout.size + layout.slots % layout.size
                arrays = _augment_rows(arrays, augment, seed, positions)
            # A PyTorch loop trains on the short batch. One row gives the same mean when repeated.
            is_kept_short = self._needs and self.batch_size == layout.size and rows > 1
            yield Batch(arrays, rows if is_kept_short else layout.size, is_last)

    def _batch(self, group: _Group, layout: BatchLayout) -> Batch:
        arrays = self.profile.schema.join(group)
        for name, length in (self._fixed_lengths or {}).items():
            arrays[name] = self.profile.schema.padding.rows(name, [c[name] for c in group], length)
        rows = rows_of(arrays)
        if not np.array_equal(layout.slots, np.arange(rows)):
            taken = layout.slots % layout.size % rows
            arrays = {name: array[taken] for name, array in arrays.items()}
        return Batch(arrays, rows)


def _augment_rows(arrays: Arrays, augment: Augment, seed: int, positions: np.ndarray) -> Arrays:
    examples = [
        augmented(
            augment,
            {name: array[row].copy() for name, array in arrays.items()},
            example_rng(seed, position),
        )
        for row, position in enumerate(positions)
    ]
    shapes = {str({name: a.shape for name, a in example.items()}) for example in examples}
    if len(shapes) > 1:
        raise TpufitError(
            "bad-augment",
            f"augment gave examples of one batch the shapes {' and '.join(sorted(shapes)[:2])}.",
            "Return the same shapes for every example.",
        )
    return {name: np.stack([example[name] for example in examples]) for name in examples[0]}
