"""Put batches on the devices ahead of the step that needs them."""

import queue
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple, Self

from tpufit.data.columns import ROLES, Column, convert, with_roles
from tpufit.data.source import Batch
from tpufit.program.placement import Placement

BATCHES_AHEAD = 2


class DeviceBatch(NamedTuple):
    arrays: dict[str, Any]
    rows: int
    ends_pass: bool = False


class Prefetcher:
    """Iterates over `batches` on the devices. Use it in a `with` block, which ends its thread."""

    def __init__(self, batches: Iterator[Batch], placement: Placement) -> None:
        self._batches, self._placement = batches, placement
        self._ready: queue.SimpleQueue[DeviceBatch | BaseException] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._closed = False
        # Batches after the first, and their seconds in the source and in transfer.
        self.timing = (0, 0.0, 0.0)
        for _ in range(BATCHES_AHEAD):
            self._permits.put(True)
        self._thread = threading.Thread(target=self._work, name="tpufit-prefetch", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed = True
        self._permits.put(False)
        # Bounded, because a source that hangs must not keep a stopping run alive.
        self._thread.join(timeout=5)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DeviceBatch:
        item = self._ready.get()
        if isinstance(item, BaseException):
            raise item
        self._permits.put(True)
        return item

    def _work(self) -> None:
        is_first = True
        try:
            while self._permits.get() and not self._closed:
                asked = perf_counter()
                batch = next(self._batches)
                given = perf_counter()
                arrays = {
                    name: convert(name, array, Column.of_batch(array).on_device().dtype)
                    for name, array in with_roles(batch.arrays, *ROLES).items()
                }
                placed = self._placement.put_batch(arrays)
                if not is_first:
                    count, source, transfer = self.timing
                    transfer += perf_counter() - given
                    self.timing = (count + 1, source + given - asked, transfer)
                is_first = False
                self._ready.put(DeviceBatch(placed, batch.rows, batch.ends_pass))
        except BaseException as error:  # Raised again on the training thread; StopIteration too.
            self._ready.put(error)
        finally:
            getattr(self._batches, "close", lambda: None)()
