"""What people see while tpufit works: a bar in terminals and notebooks, plain lines in logs."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self, TextIO

from tpufit.errors import printable

try:
    from tqdm import tqdm
except ImportError:  # A bundle's predict.py does without it, and prints lines.
    tqdm = None

_SECONDS_BETWEEN_LOG_LINES = 15.0
_SECONDS_BEFORE_NOTICE = 10.0
_SECONDS_BETWEEN_NOTICES = 30.0
_is_silent = False
_last_shown = 0.0
_waits: list[object] = []


def silence() -> None:
    """Leave the talking to another process."""
    global _is_silent
    _is_silent = True


def is_silent() -> bool:
    return _is_silent


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _stream() -> TextIO:
    # Notebooks paint stderr red.
    return sys.stdout if in_notebook() else sys.stderr


def _has_bars() -> bool:
    return tqdm is not None and (in_notebook() or _stream().isatty())


def say(text: str) -> None:
    """Print a line above any bar that is showing."""
    global _last_shown
    if not _is_silent:
        _last_shown = time.monotonic()
        (tqdm.write if _has_bars() else print)(_for(_stream(), text), file=_stream())
        _stream().flush()


def show(text: str, stream: TextIO | None = None) -> None:
    """Print a result, by default on stdout."""
    print(_for(stream or sys.stdout, text), file=stream)


def _for(stream: TextIO, text: str) -> str:
    """Users' names and texts must neither steer the terminal nor fail to encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, errors="backslashreplace").decode(encoding)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    if seconds < 3600:
        return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
    return f"{seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min"


def format_duration(seconds: float) -> str:
    """For what may take less than a second, such as a step."""
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.2g} ms"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


@contextlib.contextmanager
def announce(activity: str, seconds_spent: float = 0) -> Iterator[None]:
    """Name a slow activity that has no measurable progress, then say how long it took."""
    say(f"{activity} ...")
    started = time.monotonic() - seconds_spent
    with explaining_wait(activity, after=_SECONDS_BETWEEN_NOTICES):
        yield
    say(f"{activity} took {format_seconds(time.monotonic() - started)}")


@contextlib.contextmanager
def explaining_wait(
    activity: str, detail: Callable[[], str] = str, after: float | None = None
) -> Iterator[None]:
    """For what is usually quick: say that it goes on, whenever nothing has been shown for long."""
    started, is_done = time.monotonic(), threading.Event()

    def watch() -> None:
        patience = _SECONDS_BEFORE_NOTICE if after is None else after
        while not is_done.wait(patience / 10):
            now = time.monotonic()
            # Of several waits, the innermost knows best.
            if _waits[-1:] == [is_done] and now - max(started, _last_shown) >= patience:
                say(f"{activity}: {format_seconds(now - started)} so far{detail()}")
                patience = _SECONDS_BETWEEN_NOTICES

    watcher = threading.Thread(target=watch, name="tpufit-wait", daemon=True)
    _waits.append(is_done)
    watcher.start()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()
        _waits.remove(is_done)


class Progress:
    """Progress through `total` units of work; `total` is None where it is not known."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if not _is_silent and _has_bars():
            self._bar = tqdm(
                desc=printable(label),
                total=total,
                initial=done,
                file=_stream(),
                leave=False,
                dynamic_ncols=not in_notebook(),
                bar_format="{desc} {bar:16} {n_fmt}/{total_fmt}{postfix}",
            )

    def advance(self, units: int = 1, detail: str | None = None) -> None:
        """Count finished work. `detail` replaces the default rate and time left."""
        global _last_shown
        self._done += units
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(printable(detail or self._pace(now)), refresh=False)
            self._bar.update(units)
            _last_shown = now
        elif now - self._last_line >= _SECONDS_BETWEEN_LOG_LINES:
            self._last_line = now
            count = f"{self._done:,}" + (f"/{self._total:,}" if self._total else "")
            say(f"{self._label}: {count} {self._unit}, {detail or self._pace(now)}")

    def _pace(self, now: float) -> str:
        rate = (self._done - self._done_at_start) / max(now - self._started, 1e-9)
        pace = f"{rate:,.{0 if rate >= 10 else 2}f} {self._unit}/s"
        if self._total and rate:
            pace += f", {format_seconds((self._total - self._done) / rate)} left"
        return pace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
