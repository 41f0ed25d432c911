"""Capture a trace of a few steps, for XProf or TensorBoard's profile tab."""

from pathlib import Path
from typing import Any

import jax

from tpufit.console import say
from tpufit.training.tensorboard import TENSORBOARD_FOLDER

_STEPS = 10


class Profile:
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / TENSORBOARD_FOLDER
        self._steps = 0
        self._is_tracing = False

    def advance(self, state: Any) -> bool:
        """Call before each step from the second on; tell whether that step is in the trace."""
        if self._steps == 0:
            try:
                jax.profiler.start_trace(self._folder)
                self._is_tracing = True
            except RuntimeError as error:
                say(f"Warning: no trace is captured: {error}")
        elif self._steps == _STEPS:
            jax.block_until_ready(state)
            self.stop()
        self._steps += self._is_tracing
        return self._is_tracing

    def stop(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
            say(f"Traced {self._steps} steps. To view: pip install xprof && xprof {self._folder}")
        elif self._steps == 0:
            say("Warning: no trace is captured, since tracing begins with the second step.")
