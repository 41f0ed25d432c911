"""Sources that are read pass by pass: generators, pipelines, and indexables of whole batches."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from tpufit.console import Progress, say
from tpufit.data.augmenting import augmented
from tpufit.data.columns import Arrays, Column
from tpufit.data.order import example_rng
from tpufit.data.python_data.base import PythonSource
from tpufit.data.python_data.readers import Indexed, Items
from tpufit.data.python_data.regrouping import Group, regroup
from tpufit.data.python_data.schema import Buckets, as_chunk, padded_rows, rows_of
from tpufit.data.source import Augment, Batch, BatchLayout, Position, Source
from tpufit.errors import TpufitError

Groups = Iterator[tuple[Group, bool]]


class StreamSource(PythonSource):
    """No batch spans two passes. In training, a short last batch repeats its rows to be full."""

    _fixed_lengths: dict[str, int] | None = None

    @property
    def examples(self) -> int | None:
        return None if self.profile.batched else self.reader.length

    def steps_in_pass(self, batch_size: int) -> int | None:
        if batch_size == self.batch_size:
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
            groups = self._after(layout.size, seed, 0 if self._is_random else start_step)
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

    @property
    def _is_random(self) -> bool:
        return self.profile.sample.is_random

    def _chunks(self, items: Items) -> Iterator[Arrays]:
        for number, item in items:
            where = self.reader.where(number)
            yield self.profile.schema.conform(as_chunk(item, self.profile.batched, where), where)

    def _groups(self, items: Items, size: int, skip: int = 0, look_ahead: bool = False) -> Groups:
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
    ) -> Groups:
        """Pass after pass, from step `skip_steps` of `first_pass`."""
        reader, skip = self.reader, skip_steps * size
        if isinstance(reader, Indexed):
            reader.catch_up(first_pass)
        elif skip:
            self._announce_replay(skip_steps)
        for number in itertools.count(first_pass):
            if isinstance(reader, Indexed):
                skipped_items, skip = divmod(skip, self.batch_size or 1)
                items = reader.shuffled_items(seed, number, skipped_items, self.profile.batched)
            else:
                items = reader.items()
            yield from self._groups(items, size, skip, look_ahead)
            skip = 0

    def _after(self, size: int, seed: int, steps: int) -> Groups:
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
        self, groups: Groups, layout: BatchLayout, seed: int, step: int, augment: Augment | None
    ) -> Iterator[Batch]:
        for number, (group, is_last) in enumerate(groups, step):
            arrays = self._batch(group, layout).arrays
            if augment is not None:
                positions = number * layout.size + layout.slots % layout.size
                arrays = _augment_rows(arrays, augment, seed, positions)
            yield Batch(arrays, layout.size, is_last)

    def _batch(self, group: Group, layout: BatchLayout) -> Batch:
        arrays = self.profile.schema.join(group)
        for name, length in (self._fixed_lengths or {}).items():
            arrays[name] = padded_rows([chunk[name] for chunk in group], length)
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
