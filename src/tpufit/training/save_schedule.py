"""When to checkpoint."""

import math
import time
from collections.abc import Callable

from tpufit.data.loader import usable_cores

_FIRST_SAVE_SECONDS = 30.0
_SECONDS_BETWEEN_PREEMPTIONS = 3600.0
_LARGEST_SHARE_OF_TIME = 0.015


def best_interval(cost: float) -> float:
    """Seconds between saves that each cost `cost` seconds.

    Young's formula balances saving against the work that a preemption loses. Where saves are
    very slow, the cap on their share of the time takes over.
    """
    return max(math.sqrt(2 * cost * _SECONDS_BETWEEN_PREEMPTIONS), cost / _LARGEST_SHARE_OF_TIME)


class SaveSchedule:
    """Every `every` steps or, by default, at an interval chosen from what the last save cost."""

    def __init__(self, every: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._every, self._clock = every, clock
        self._due_at = clock() + _FIRST_SAVE_SECONDS
        self._saved_at: float | None = None
        self._blocked_seconds = 0.0

    def is_due_by_count(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def is_due_by_time(self, at_epoch_end: bool = False) -> bool:
        if self._every is not None:
            return False
        return (at_epoch_end and self._saved_at is None) or self._clock() >= self._due_at

    def saved(self, blocked_seconds: float) -> None:
        self._saved_at, self._blocked_seconds = self._clock(), blocked_seconds
        self._due_at = self._saved_at + best_interval(blocked_seconds)

    def still_writing(self) -> None:
        """Note that the last save is still in the background, where it takes about one core."""
        if self._saved_at is not None:
            writing = self._clock() - self._saved_at
            cost = self._blocked_seconds + writing / usable_cores()
            self._due_at = self._saved_at + max(best_interval(cost), 2 * writing)
