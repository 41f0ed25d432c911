"""Fill batches from an indexed source on several threads, in an order that threads cannot alter."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tpufit.data.buffers import BufferPool
from tpufit.data.columns import Arrays, Column
from tpufit.data.source import Batch

_BATCHES_AHEAD = 2
_MOST_THREADS = 64
# Below this, handing work to a thread costs more than doing it.
_SMALLEST_TASK_SECONDS = 5e-4


class Request(NamedTuple):
    """The examples of one batch, and their positions in the stream, which key augmentation."""

    indices: np.ndarray
    positions: np.ndarray
    rows: int


Fill = Callable[[np.ndarray, np.ndarray, Arrays], None]


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def load(fill: Fill, columns: Mapping[str, Column], requests: Iterable[Request]) -> Iterator[Batch]:
    """Yield a batch for each request, calling `fill(indices, positions, out)` on parts of it."""
    buffers = BufferPool()
    threads = min(usable_cores(), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="tpufit-loader")
    pending: deque[tuple[Batch, list[Future[float]]]] = deque()
    seconds_a_batch = threads * _SMALLEST_TASK_SECONDS

    def fill_part(request: Request, arrays: Arrays, part: slice) -> float:
        started = time.perf_counter()
        out = {name: array[part] for name, array in arrays.items()}
        fill(request.indices[part], request.positions[part], out)
        return time.perf_counter() - started

    def finish_oldest() -> Batch:
        nonlocal seconds_a_batch
        batch, tasks = pending.popleft()
        if tasks:
            seconds_a_batch = sum(task.result() for task in tasks)
        return batch

    try:
        for request in requests:
            count = len(request.indices)
            arrays = {n: buffers.empty((count, *c.shape), c.dtype) for n, c in columns.items()}
            parts = min(threads, count, int(seconds_a_batch / _SMALLEST_TASK_SECONDS))
            if parts == 0:
                seconds_a_batch = fill_part(request, arrays, slice(None))
            cuts = [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
            tasks = [pool.submit(fill_part, request, arrays, cut) for cut in cuts]
            pending.append((Batch(arrays, request.rows), tasks))
            if len(pending) > _BATCHES_AHEAD:
                yield finish_oldest()
        while pending:
            yield finish_oldest()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
