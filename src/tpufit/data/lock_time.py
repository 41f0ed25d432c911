"""Measure the part of loading that more cores cannot share: what runs under a lock.

A probe sleeps, and needs the interpreter lock to wake. If that is free, the kernel has switched
away from the probe once, for the sleep; if it is held, at least twice. So each sleep is a sample
that needs no precise clock. The sleeps end on regular ticks: were each counted from the end of the
last wait, holds of about one interval would weigh half as much again as they should.
"""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tpufit.data.source import TURNS

_LEAST_SAMPLES, _PATIENCE_SECONDS = 30, 5.0
# Between the samples of a measurement, and of a look at a training run.
_SAMPLING_SECONDS, _WATCHING_SECONDS = 1e-3, 1e-2


class LockProbe:
    """Samples from its own thread until `stop`, and counts the samples for which `when` is true.

    Args:
        locks: Others under which threads take turns.
        clock: The CPU time to take a share of, by default the process's.
    """

    def __init__(
        self,
        interval: float = _WATCHING_SECONDS,
        locks: Sequence[Any] = (),
        when: Callable[[], bool] = lambda: True,
        clock: Callable[[], float] = time.process_time,
    ) -> None:
        self._interval, self._locks, self._when = interval, (TURNS, *locks), when
        self._clock = clock
        self.samples, self._held, self._total = 0, 0.0, 0.0
        self._is_stopped = False
        if sys.platform == "linux":  # No other system counts switches by thread.
            threading.Thread(target=self._sample, name="tpufit-probe", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True

    @property
    def share(self) -> float | None:
        """Of the CPU time, how much passed with a lock held. None if it is unknown."""
        return self._held / self._total if self.samples >= _LEAST_SAMPLES and self._total else None

    def _sample(self) -> None:
        interval, tick, waking = self._interval, time.perf_counter(), 0.0
        while not self._is_stopped:
            began, started, before = time.perf_counter(), self._clock(), _switches()
            tick += interval
            time.sleep(max(tick - began, 1e-6))
            if self._is_stopped:  # The thread whose clock it reads may be gone.
                break
            switches, ended = _switches() - before, time.perf_counter()
            late = max(0, ended - tick)
            tick += late // interval * interval
            if switches > 1:
                late = max(0, late - 2 * waking)  # It woke from the sleep, and then from the wait.
            else:
                waking = late
            cores = (self._clock() - started) / (ended - began)
            if switches and self._when():
                # The ticks that passed while it waited for the lock would have found that held.
                seconds = (1 + late // interval) * interval * cores
                self.samples += 1
                self._total += seconds
                self._held += seconds * (switches > 1 or any(map(_is_taken, self._locks)))


class Cost(NamedTuple):
    """The CPU seconds of one example, and those of them that hold a lock."""

    seconds: float
    serial_seconds: float

    @property
    def serial_share(self) -> float:
        return self.serial_seconds / self.seconds

    def speedup(self, threads: int) -> float:
        """The most that so many threads gain over one."""
        return min(threads, 1 / self.serial_share)


def cost_of(work: Iterable[int], seconds: float, locks: Sequence[Any] = ()) -> Cost | None:
    """Go through `work`, which yields counts of examples, for about `seconds` on this thread."""
    if sys.platform != "linux":
        return None
    # The process's clock learns of other threads only at the kernel's ticks, which are too coarse.
    own = functools.partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
    probe, examples = LockProbe(_SAMPLING_SECONDS, locks, clock=own), 0
    started, began = time.thread_time(), time.perf_counter()
    with contextlib.ExitStack() as stack:
        stack.callback(probe.stop)
        for count in work:
            examples += count
            # A busy machine needs longer for enough samples.
            is_pending = 0 < probe.samples < _LEAST_SAMPLES
            if time.perf_counter() - began >= seconds + _PATIENCE_SECONDS * is_pending:
                break
    each, share = (time.thread_time() - started) / max(examples, 1), probe.share
    # No sample of a lock does not show that none is ever held.
    return None if share is None or not each else Cost(each, each * max(share, 1 / probe.samples))


def _switches() -> int:
    import resource  # Windows has none.

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _is_taken(lock: Any) -> bool:
    if is_free := lock.acquire(blocking=False):
        lock.release()
    return not is_free
