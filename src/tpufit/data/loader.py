"""Fill batches from an indexed source on several threads, in an order that threads cannot alter."""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tpufit.data.buffers import BufferPool
from tpufit.data.columns import Arrays, Column
from tpufit.data.source import Batch

# Each thread holds the interpreter lock for some of its time, so more than these only queue.
_MOST_THREADS = 64
# Below this, handing work to a thread costs a good part of doing it.
_SMALLEST_TASK_SECONDS = 5e-4
_LEAST_LOADS_AHEAD, _MOST_BYTES_AHEAD = 2, 256 << 20
_MOST_BATCHES_A_LOAD, _MOST_BYTES_A_LOAD = 64, 8 << 20
_CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


class Request(NamedTuple):
    """The examples of one batch, and their positions in the stream, which key augmentation."""

    indices: np.ndarray
    positions: np.ndarray
    rows: int


Fill = Callable[[np.ndarray, np.ndarray, Arrays], None]


def usable_cores() -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, _CPU_QUOTA_FILE.read_text().split())
    except (OSError, ValueError):
        return cores or 1
    return max(1, min(cores or 1, math.ceil(quota / period)))


class _Load(NamedTuple):
    """Consecutive batches in one set of arrays, which `tasks` are filling."""

    requests: list[Request]
    arrays: Arrays
    tasks: list[Future[float]]

    def batches(self) -> Iterator[Batch]:
        end = 0
        for request in self.requests:
            start, end = end, end + len(request.indices)
            yield Batch({name: a[start:end] for name, a in self.arrays.items()}, request.rows)


class _Loader:
    """Sizes its tasks by how long the last ones took.

    A slow batch is cut into a task for each thread, and quick batches are filled several to a
    task. With more threads than a batch has rows, more batches are loaded ahead.
    """

    def __init__(self, fill: Fill, columns: Mapping[str, Column]) -> None:
        self._fill, self._columns = fill, columns
        self._row_bytes = max(1, sum(column.nbytes for column in columns.values()))
        self._buffers = BufferPool()
        self._threads = min(usable_cores(), _MOST_THREADS)
        self.pool = ThreadPoolExecutor(self._threads, thread_name_prefix="tpufit-loader")
        self._pending: deque[_Load] = deque()
        self._seconds_a_row = _SMALLEST_TASK_SECONDS

    def batches(self, requests: Iterator[Request]) -> Iterator[Batch]:
        # The first batch comes by itself: it may be all that is wanted, and it sets the pace.
        for request in itertools.islice(requests, 1):
            self._start([request])
            yield from self._finish_oldest()
        for request in requests:
            self._start([request, *itertools.islice(requests, self._batches_a_load(request) - 1)])
            while self._is_far_enough_ahead():
                yield from self._finish_oldest()
        while self._pending:
            yield from self._finish_oldest()

    def _batches_a_load(self, request: Request) -> int:
        rows = max(1, len(request.indices))
        most = min(_MOST_BATCHES_A_LOAD, _MOST_BYTES_A_LOAD // (rows * self._row_bytes))
        wanted = 4 * _SMALLEST_TASK_SECONDS / max(rows * self._seconds_a_row, 1e-9)
        # Powers of two, so that the buffers come in few sizes.
        return 1 << (max(1, int(min(most, wanted))).bit_length() - 1)

    def _is_far_enough_ahead(self) -> bool:
        if len(self._pending) <= _LEAST_LOADS_AHEAD:
            return False
        tasks = sum(len(load.tasks) for load in self._pending)
        size = sum(array.nbytes for load in self._pending for array in load.arrays.values())
        return tasks > 2 * self._threads or size > _MOST_BYTES_AHEAD

    def _start(self, requests: list[Request]) -> None:
        indices = np.concatenate([request.indices for request in requests])
        positions = np.concatenate([request.positions for request in requests])
        count = len(indices)
        arrays = {
            n: self._buffers.empty((count, *c.shape), c.dtype) for n, c in self._columns.items()
        }
        worthwhile = int(count * self._seconds_a_row / _SMALLEST_TASK_SECONDS)
        parts = 1 if len(requests) > 1 else max(1, min(self._threads, count, worthwhile))
        tasks = []
        for number in range(parts):
            part = slice(count * number // parts, count * (number + 1) // parts)
            out = {name: array[part] for name, array in arrays.items()}
            tasks.append(self.pool.submit(self._timed_fill, indices[part], positions[part], out))
        self._pending.append(_Load(requests, arrays, tasks))

    def _timed_fill(self, indices: np.ndarray, positions: np.ndarray, out: Arrays) -> float:
        started = time.perf_counter()
        if len(indices):
            self._fill(indices, positions, out)
        return time.perf_counter() - started

    def _finish_oldest(self) -> Iterator[Batch]:
        load = self._pending.popleft()
        seconds = sum(task.result() for task in load.tasks)
        self._seconds_a_row = seconds / max(1, sum(len(r.indices) for r in load.requests))
        return load.batches()


def load(fill: Fill, columns: Mapping[str, Column], requests: Iterable[Request]) -> Iterator[Batch]:
    """Yield a batch for each request, calling `fill(indices, positions, out)` on parts of them."""
    loader = _Loader(fill, columns)
    try:
        yield from loader.batches(iter(requests))
    finally:
        loader.pool.shutdown(wait=False, cancel_futures=True)
