"""The batches of `fit`: those of `Source.shuffled`, by the way that suits a large host."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpufit.columns import Arrays, Column
from tpufit.data.augmentations import (
    Compose,
    RandomFlip,
    RandomResizedCrop,
    augmented,
    put_row,
    steps_of,
    takes_stored,
)
from tpufit.data.indexed import IndexedSource
from tpufit.data.loader import Fill, load, rows_a_task
from tpufit.data.lock_time import Cost, cost_of
from tpufit.data.order import example_rng, example_rngs
from tpufit.data.processes import Workers
from tpufit.data.python_data.sources import PythonSource
from tpufit.data.sound_sources import SoundClips
from tpufit.data.source import Augment, Batch, BatchLayout, Source
from tpufit.errors import TpufitError, option
from tpufit.store.kept_images import keeping

_MOST_MEASURED_ROWS, _MOST_MEASURED_BYTES = 1024, 32 << 20


@dataclasses.dataclass(frozen=True)
class Feed:
    """A source with its augmentation."""

    source: Source
    seed: int
    augment: Augment | None

    def batches(
        self,
        layout: BatchLayout,
        start_step: int = 0,
        processes: int | None = None,
        *,
        in_bytes: bool = False,
    ) -> Iterator[Batch]:
        """With `in_bytes`, large columns of two values may come as `Batch.pairs` describes."""
        if processes:
            self.check_processes()
            return self._in_processes(layout, start_step, processes)
        only_moves = all(type(step) is RandomFlip for step in steps_of(self.augment))
        if in_bytes and only_moves and isinstance(self.source, IndexedSource):
            source, pairs = self.source._in_bytes()
            if pairs:
                return _with_pairs(
                    source.shuffled(layout, self.seed, start_step, self.augment), pairs
                )
        return self.source.shuffled(layout, self.seed, start_step, self.augment)

    @property
    def locks(self) -> list[Any]:
        """Those under which the user's source is read."""
        return [source.reader.lock for source in _python_sources(self.source)]

    @property
    def suits_processes(self) -> bool:
        """Fused steps hold the lock for less time than sending their pixels to a process does."""
        return self._obstacle is None and not self._is_fused

    def check_processes(self) -> None:
        if obstacle := self._obstacle:
            message = f"{option('loader_processes')} is set, but {obstacle[0]}."
            raise TpufitError("bad-argument", message, obstacle[1])

    def cost(self, seconds: float) -> Cost | None:
        """Of loading on threads, measured for `seconds`. None for a stream, which has one."""
        source, augment = self._indexed
        if source is None:
            return None
        fill, columns = source._filling(self.seed, augment)
        row_bytes = max(1, sum(column.nbytes for column in columns.values()))
        most = max(1, min(_MOST_MEASURED_ROWS, _MOST_MEASURED_BYTES // row_bytes))
        arrays = {name: np.empty((most, *c.shape), c.dtype) for name, c in columns.items()}
        draws = np.random.default_rng(0)

        def tasks() -> Iterator[int]:
            """Of the size that a thread gets, since each call has a cost of its own."""
            rows, position = 1, 0
            while True:
                out = {name: array[:rows] for name, array in arrays.items()}
                indices, started = draws.integers(len(source), size=rows), time.thread_time()
                fill(indices, np.arange(position, position := position + rows), out)
                each = max(time.thread_time() - started, 1e-9) / rows
                yield rows
                rows = min(most, rows_a_task(each, row_bytes))

        return cost_of(tasks(), seconds, self.locks)

    @property
    def _indexed(self) -> tuple[IndexedSource | None, Augment | None]:
        if isinstance(self.source, SoundClips):
            return self.source.parent, self.source.in_a_window(self.augment)
        return self.source if isinstance(self.source, IndexedSource) else None, self.augment

    @property
    def _is_fused(self) -> bool:
        source, augment = self._indexed
        if source is None or augment is None or _python_sources(source):
            return False
        return source._fused(augment) is not None

    @property
    def _obstacle(self) -> tuple[str, str] | None:
        source, augment = self._indexed
        if source is None:
            return (
                "the data is not read by index, as single examples of one shape",
                'Pass cache="folder" too, or leave it out. A DataLoader has num_workers for this.',
            )
        steps: Any = augment.steps if type(augment) is Compose else ()
        is_crop_and_mirror = (
            [type(step) for step in steps] == [RandomResizedCrop, RandomFlip]
            and steps[1].directions == ("horizontal",)
            and self._is_fused
        )
        if not _python_sources(source) and (is_crop_and_mirror or not _divided(augment)[1].steps):
            return (
                "no Python source or augmentation is there to run in them",
                "Leave it out: threads read and crop the data on every core.",
            )
        return None

    def _in_processes(self, layout: BatchLayout, start_step: int, count: int) -> Iterator[Batch]:
        source, augment = self._indexed
        assert source is not None
        fill, columns = source._filling(self.seed, augment)
        if _python_sources(source):
            workers = Workers(count, functools.partial(_filled, fill, columns))
            fill = functools.partial(_fill_there, workers)
        else:
            # The data is read here, so that it is in memory once, and decoded once.
            assert augment is not None
            workers = Workers(count, functools.partial(_augmented_all, _divided(augment)[1]))
            fill = functools.partial(_augment_there, workers, source, augment, self.seed)
        requests = source._requests(layout, self.seed, start_step)
        return _then_closing(load(fill, columns, requests, count), workers)


def _then_closing(batches: Iterator[Batch], workers: Workers) -> Iterator[Batch]:
    try:
        yield from batches
    finally:
        workers.close()


def _with_pairs(batches: Iterator[Batch], pairs: dict[str, np.ndarray]) -> Iterator[Batch]:
    return (batch._replace(pairs=pairs) for batch in batches)


def _python_sources(source: Source) -> list[PythonSource]:
    if isinstance(source, PythonSource):
        return [source]
    below = [source.parent] if hasattr(source, "parent") else getattr(source, "parts", ())
    return [*itertools.chain.from_iterable(map(_python_sources, below))]


def _divided(augment: Augment | None) -> tuple[Augment | None, Compose]:
    """A first step that reads the stored example itself, and the steps after it."""
    steps = steps_of(augment)
    if augment is not None and takes_stored(augment):
        return steps[0], Compose(*steps[1:])
    return None, Compose(*steps)


def _filled(
    fill: Fill, columns: dict[str, Column], indices: np.ndarray, positions: np.ndarray
) -> Arrays:
    out = {name: np.empty((len(indices), *c.shape), c.dtype) for name, c in columns.items()}
    fill(indices, positions, out)
    return out


def _fill_there(workers: Workers, indices: np.ndarray, positions: np.ndarray, out: Arrays) -> None:
    def use(arrays: Arrays) -> None:
        for name, target in out.items():
            target[...] = arrays[name]

    workers.call(use, indices, positions)


def _augmented_all(augment: Augment, tasks: list[tuple[Arrays, dict[str, Any]]]) -> list[Arrays]:
    rng, results = example_rng(0, 0), []
    for example, state in tasks:
        rng.bit_generator.state = state
        results.append(augmented(augment, example, rng))
    return results


def _augment_there(
    workers: Workers,
    source: IndexedSource,
    augment: Augment,
    seed: int,
    indices: np.ndarray,
    positions: np.ndarray,
    out: Arrays,
) -> None:
    def use(examples: list[Arrays]) -> None:
        for row, (index, example) in enumerate(zip(indices, examples, strict=True)):
            put_row(example, out, row, index)

    first, tasks = _divided(augment)[0], []
    with keeping():
        rngs = example_rngs(seed, positions.tolist())
        for example, rng in zip(source._to_augment(augment, indices), rngs, strict=True):
            example = augmented(first, example, rng) if first else example
            tasks.append((example, rng.bit_generator.state))
    workers.call(use, tasks)
