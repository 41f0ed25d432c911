"""Notice a signal or the end of the time allowed, so that the loop can save before it leaves."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from tpufit.errors import EXIT_RESUMABLE


class StopRequest:
    """In its `with` block, SIGTERM and a first Ctrl-C only set a flag."""

    def __init__(self, seconds: float | None) -> None:
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._earlier_handlers: dict[signal.Signals, Any] = {}
        self._signal: signal.Signals | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._earlier_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def reason(self) -> str | None:
        if self._signal is not None:
            return "Ctrl-C" if self._signal == signal.SIGINT else self._signal.name
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return "the time limit"
        return None

    def pass_on(self) -> None:
        """Let a held signal take effect, so that a script does not go on with half a model."""
        if self._signal is None:
            return
        handler = self._earlier_handlers[self._signal]
        if not callable(handler):
            raise SystemExit(EXIT_RESUMABLE)
        handler(self._signal, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = signal.Signals(number)
