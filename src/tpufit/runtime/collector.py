"""Keep Python's garbage collector from visiting, again and again, objects that stay."""

import contextlib
import gc
from collections.abc import Iterator

_has_frozen = False


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """For importing, building and tracing, which make millions of objects and hold no batches."""
    before = gc.get_threshold()
    seldom = (before[0] and max(before[0], 100_000), *before[1:])
    gc.set_threshold(*seldom)
    try:
        yield
    finally:
        if gc.get_threshold() == seldom:  # Otherwise the user's code has chosen its own.
            gc.set_threshold(*before)


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """For a command's imports, before any code of the user's: no collection sees them again."""
    global _has_frozen
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not _has_frozen:
            gc.freeze()
        _has_frozen = True
        if was_enabled:
            gc.enable()
