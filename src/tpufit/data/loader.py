"""Fill batches from an indexed source on several threads, in an order that threads cannot alter."""

import functools
import itertools
import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tpufit.columns import Arrays, Column
from tpufit.data.source import Batch
from tpufit.hardware.detection import usable_cores

# Each thread holds the interpreter lock for some of its time, so more than these only queue.
MOST_THREADS = 64
# Starting a task holds the lock for about 0.5 ms, since its Python has left the caches. Its rows
# share that, so a task lasts for the first of these times, or up to the second to get enough rows.
_TASK_SECONDS, _MOST_TASK_SECONDS = 8e-3, 64e-3
_ENOUGH_ROWS, _ENOUGH_BYTES = 128, 20 << 20
# A batch that is quicker than this, and smaller, is not worth handing to a thread.
_HANDOVER_SECONDS, _LEAST_COPY = 5e-4, 256 << 10
_LEAST_BATCHES_AHEAD, _BYTES_AHEAD, _BYTES_AHEAD_A_THREAD = 2, 256 << 20, 30 << 20
_MOST_BATCHES_AT_ONCE, _MOST_BYTES_AT_ONCE = 16, 5 << 20
_SMALLEST_POOLED_BYTES = 1 << 16
# A caller who kept many batches and lets go of them gets the memory back.
_MOST_IDLE_BLOCKS = 16
# JAX takes host memory without a copy only at this alignment.
_ALIGNMENT = 64

Fill = Callable[[np.ndarray, np.ndarray, Arrays], None]


class BatchRequest(NamedTuple):
    """The examples of one batch, and their positions in the stream, which key augmentation."""

    indices: np.ndarray
    positions: np.ndarray
    rows: int


def load(
    fill: Fill,
    columns: Mapping[str, Column],
    requests: Iterable[BatchRequest],
    threads: int | None = None,
) -> Iterator[Batch]:
    """Yield a batch for each request, calling `fill(indices, positions, out)` on parts of them."""
    loader = _Loader(fill, columns, threads)
    try:
        yield from loader.batches(iter(requests))
    finally:
        loader.pool.shutdown(wait=False, cancel_futures=True)


def rows_a_task(seconds_a_row: float, row_bytes: int) -> int:
    enough = _enough_rows(seconds_a_row, row_bytes)
    return max(1, int(_TASK_SECONDS / seconds_a_row), enough)


class BufferPool:
    """Hands out arrays whose memory comes back once nothing refers to it any more.

    Fresh pages cost as much as the copy that fills them. JAX holds a reference for as long as a
    transfer or a step reads a host array, and so does a caller who keeps a batch, so neither can
    see it overwritten.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, deque[memoryview]] = defaultdict(
            functools.partial(deque, maxlen=_MOST_IDLE_BLOCKS)
        )

    def empty(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST_POOLED_BYTES:
            return np.empty(shape, dtype)
        free = self._free[size]
        block = free.pop() if free else _aligned_block(size)
        # Through a memoryview, so that views of the result keep `lease` alive and not `block`.
        lease = np.frombuffer(block, dtype)
        weakref.finalize(lease, free.append, block)
        return lease.reshape(shape)


class _Loader:
    """Divides the work by how long the last batches took.

    A slow batch is cut into tasks, and with more threads than that, more batches are loaded ahead.
    Quick batches are filled several at once: small ones by the caller's thread when they are asked
    for, and larger ones, whose time goes on copying, as one task.
    """

    def __init__(self, fill: Fill, columns: Mapping[str, Column], threads: int | None) -> None:
        self._fill, self._columns = fill, columns
        self._row_bytes = max(1, sum(column.nbytes for column in columns.values()))
        self._buffers = BufferPool()
        self._threads = threads or min(usable_cores(), MOST_THREADS)
        self.pool = ThreadPoolExecutor(self._threads, thread_name_prefix="tpufit-loader")
        self._pending: deque[_Work] = deque()
        self._pending_rows = self._pending_tasks = 0
        self._seconds_a_row = _MOST_TASK_SECONDS

    def batches(self, requests: Iterator[BatchRequest]) -> Iterator[Batch]:
        # The first batch comes by itself: it may be all that is wanted, and it sets the pace.
        for request in itertools.islice(requests, 1):
            self._start([request])
            yield from self._finish_oldest()
        for request in requests:
            rows = max(1, len(request.indices))
            seconds, size = rows * self._seconds_a_row, rows * self._row_bytes
            is_light = seconds < _HANDOVER_SECONDS and (size < _LEAST_COPY or self._threads == 1)
            affordable = int((_HANDOVER_SECONDS if is_light else _TASK_SECONDS) / seconds)
            count = min(affordable, _MOST_BYTES_AT_ONCE // size)
            if not is_light:
                count = max(count, _enough_rows(self._seconds_a_row, self._row_bytes) // rows)
            count = min(count, _MOST_BATCHES_AT_ONCE)
            group = [request, *itertools.islice(requests, max(0, count - 1))]
            if is_light:
                while self._pending:
                    yield from self._finish_oldest()
                yield from self._fill_now(group)
            else:
                self._start(group)
                while self._is_far_enough_ahead():
                    yield from self._finish_oldest()
        while self._pending:
            yield from self._finish_oldest()

    def _laid_out(self, group: list[BatchRequest]) -> tuple[np.ndarray, np.ndarray, Arrays]:
        indices = np.concatenate([request.indices for request in group])
        positions = np.concatenate([request.positions for request in group])
        rows, empty = len(indices), self._buffers.empty
        arrays = {name: empty((rows, *c.shape), c.dtype) for name, c in self._columns.items()}
        return indices, positions, arrays

    def _timed_fill(self, indices: np.ndarray, positions: np.ndarray, out: Arrays) -> float:
        started = time.perf_counter()
        if len(indices):
            self._fill(indices, positions, out)
        return time.perf_counter() - started

    def _note_pace(self, seconds: float, rows: int) -> None:
        # It rises by steps, so that one pause of the process does not change the way of working.
        self._seconds_a_row = max(1e-9, min(seconds / max(1, rows), 1.5 * self._seconds_a_row))

    def _fill_now(self, group: list[BatchRequest]) -> Iterator[Batch]:
        indices, positions, arrays = self._laid_out(group)
        self._note_pace(self._timed_fill(indices, positions, arrays), len(indices))
        return _cut(arrays, group)

    def _start(self, group: list[BatchRequest]) -> None:
        (indices, positions, arrays), tasks = self._laid_out(group), []
        count = len(indices)
        parts = max(
            1, min(self._threads, count // rows_a_task(self._seconds_a_row, self._row_bytes))
        )
        for number in range(parts):
            part = slice(count * number // parts, count * (number + 1) // parts)
            out = {name: array[part] for name, array in arrays.items()}
            tasks.append(self.pool.submit(self._timed_fill, indices[part], positions[part], out))
        self._pending.append(_Work(group, arrays, count, tasks))
        self._pending_rows += count
        self._pending_tasks += parts

    def _is_far_enough_ahead(self) -> bool:
        if len(self._pending) <= _LEAST_BATCHES_AHEAD:
            return False
        size, most = self._pending_rows * self._row_bytes, _BYTES_AHEAD_A_THREAD * self._threads
        return self._pending_tasks > 2 * self._threads or size > max(most, _BYTES_AHEAD)

    def _finish_oldest(self) -> Iterator[Batch]:
        group, arrays, rows, tasks = self._pending.popleft()
        self._pending_rows -= rows
        self._pending_tasks -= len(tasks)
        self._note_pace(sum(task.result() for task in tasks), rows)
        return _cut(arrays, group)


class _Work(NamedTuple):
    group: list[BatchRequest]
    arrays: Arrays
    rows: int
    tasks: list[Future[float]]


def _enough_rows(seconds_a_row: float, row_bytes: int) -> int:
    return min(_ENOUGH_ROWS, _ENOUGH_BYTES // row_bytes, int(_MOST_TASK_SECONDS / seconds_a_row))


def _cut(arrays: Arrays, group: list[BatchRequest]) -> Iterator[Batch]:
    end = 0
    for request in group:
        start, end = end, end + len(request.indices)
        yield Batch({name: array[start:end] for name, array in arrays.items()}, request.rows)


def _aligned_block(size: int) -> memoryview:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory.data[start : start + size]
