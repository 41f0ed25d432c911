"""When to checkpoint."""

import time

_FIRST_SAVE_SECONDS = 60.0
_TRAINING_SECONDS_PER_SAVE_SECOND = 100


class SaveSchedule:
    """Every `every` steps or, by default, as often as keeps saving near 1% of the time."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._due_at = time.monotonic() + _FIRST_SAVE_SECONDS
        self._has_saved = False

    def is_due(self, step: int, at_epoch_end: bool) -> bool:
        if self._every is not None:
            return step % self._every == 0
        return (at_epoch_end and not self._has_saved) or time.monotonic() >= self._due_at

    def saved(self, seconds: float) -> None:
        self._has_saved = True
        self._due_at = time.monotonic() + seconds * _TRAINING_SECONDS_PER_SAVE_SECOND
