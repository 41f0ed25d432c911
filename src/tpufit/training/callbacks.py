"""Run Keras callbacks beside a loop that keeps its state outside the model."""

from collections.abc import Callable
from typing import Any

import keras

from tpufit.errors import TpufitError
from tpufit.program.program import Program
from tpufit.program.state import State, read_variables, write_variables
from tpufit.runtime.keras_internals import offer_state, overrides, withdraw_state
from tpufit.training.evaluation import plain_logs

_TRAIN_BATCH_HOOKS = (
    "on_batch_begin",
    "on_batch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
)
_TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


class Callbacks:
    """A job's callbacks. Each method that takes the state returns it as the callbacks left it."""

    def __init__(self, program: Program) -> None:
        job = program.workload.job
        self.all = list(job.callbacks)
        self._program = program
        for callback in self.all:
            _check_callback(callback)
            callback.set_model(program.model)
            callback.set_params(
                {"epochs": job.epochs, "steps": program.workload.steps_per_epoch, "verbose": 0}
            )
        self.per_train_batch = [c for c in self.all if _has_hooks(c, _TRAIN_BATCH_HOOKS)]
        self._per_test_batch = [c for c in self.all if _has_hooks(c, _TEST_BATCH_HOOKS)]

    def notify(self, hook: str, state: State, *arguments: Any) -> State:
        """Call a hook that comes at most once an epoch, with the model up to date."""
        if not self.all:
            return state
        variables, shardings = self._program.variables, self._program.shardings
        write_variables(variables, state)
        for callback in self.all:
            getattr(callback, hook)(*arguments)
        return read_variables(variables, shardings, state)

    def notify_batch(self, hook: str, state: State, index: int, logs: dict[str, Any]) -> State:
        """Call a training batch hook. Updating the model is slow, so it happens on demand."""
        program, plain = self._program, plain_logs(logs)
        offer_state(program.model, state)
        try:
            for callback in self.per_train_batch:
                getattr(callback, hook)(index, plain)
        finally:
            was_read = withdraw_state(program.model)
        return read_variables(program.variables, program.shardings, state) if was_read else state

    def around_test_batch(self, index: int, step: Callable[[], Any]) -> Any:
        for callback in self._per_test_batch:
            callback.on_test_batch_begin(index, {})
        logs = step()
        for callback in self._per_test_batch:
            callback.on_test_batch_end(index, plain_logs(logs))
        return logs


def _has_hooks(callback: Any, hooks: tuple[str, ...]) -> bool:
    """Batch hooks make the host wait for every step, so only those that do something count."""
    stock = keras.callbacks.ModelCheckpoint
    if isinstance(callback, stock) and callback.save_freq == "epoch":
        return overrides(callback, stock, *hooks)
    return overrides(callback, keras.callbacks.Callback, *hooks)


def _check_callback(callback: Any) -> None:
    if not isinstance(callback, keras.callbacks.Callback):
        raise TpufitError(
            "bad-argument",
            f"callbacks holds {callback!r:.200}.",
            "Pass instances of keras.callbacks.Callback.",
        )
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        raise TpufitError(
            "bad-argument",
            "callbacks holds BackupAndRestore, which would overwrite the state that fit restores.",
            "Remove it: calling fit again resumes the run.",
        )
