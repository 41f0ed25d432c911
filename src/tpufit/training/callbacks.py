"""Run Keras callbacks beside a loop that keeps its state outside the model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from tpufit.errors import TpufitError
from tpufit.program.program import Program
from tpufit.program.state import State, read_variables, write_variables
from tpufit.runtime.keras_internals import offer_state, overrides, withdraw_state
from tpufit.training.evaluation import plain_logs, to_host
from tpufit.training.hosts import is_first_host

_TRAIN_BATCH_HOOKS = (
    "on_batch_begin",
    "on_batch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
)
_WRITERS = (keras.callbacks.CSVLogger, keras.callbacks.ModelCheckpoint, keras.callbacks.TensorBoard)
_TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


class Callbacks:
    """A job's callbacks. Each method that takes the state returns it as the callbacks left it."""

    def __init__(self, program: Program) -> None:
        job = program.workload.job
        self.all = [c for c in job.callbacks if is_first_host() or not isinstance(c, _WRITERS)]
        self._program, self._optimizer = program, program.model.optimizer
        for callback in self.all:
            callback.set_model(program.model)
            callback.set_params(
                {"epochs": job.epochs, "steps": program.workload.steps_per_epoch, "verbose": 0}
            )
        self.per_train_batch = [c for c in self.all if _has_hooks(c, _TRAIN_BATCH_HOOKS)]
        self._per_test_batch = [c for c in self.all if _has_hooks(c, _TEST_BATCH_HOOKS)]

    def notify(self, hook: str, state: State, *arguments: Any) -> State:
        """Call a hook that comes at most once an epoch, with the model up to date."""
        if not self._program.workload.job.callbacks:
            return state
        variables, shardings = self._program.variables, self._program.shardings
        write_variables(variables, state)
        with self._whole_weights_on_host():
            for callback in self.all:
                getattr(callback, hook)(*arguments)
        if hook != "on_train_end":
            self._require_same_model(hook)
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

    def close_logs(self) -> None:
        """Training that stops early gets no `on_train_end`, yet must not leave files open."""
        for callback in self.all:
            if isinstance(callback, keras.callbacks.CSVLogger):
                keras.callbacks.CSVLogger.on_train_end(callback)

    def _require_same_model(self, hook: str) -> None:
        """The compiled step would go on as before, and ignore such a change in silence."""
        model, trained = self._program.model, self._program.variables.trainable
        is_same = [*map(id, model.trainable_variables)] == [*map(id, trained)]
        if not is_same or model.optimizer is not self._optimizer:
            raise TpufitError(
                "bad-argument",
                f"In {hook}, a callback compiled the model again or changed which layers train.",
                "Train in two stages: fit, change and compile run.model, "
                "then fit Job(model=run.model, ...) in a new folder.",
            )

    @contextlib.contextmanager
    def _whole_weights_on_host(self) -> Iterator[None]:
        """Let `get_weights` and `set_weights` work on a model that no one device could hold."""
        model = self._program.model
        if self._program.plan.sharding == "data":
            yield
            return
        vars(model)["get_weights"] = lambda: to_host([weight.value for weight in model.weights])
        try:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                yield
        finally:
            del vars(model)["get_weights"]


def attach_history(model: keras.Model, history: dict[str, list[Any]]) -> None:
    """Code written for Keras's own fit reads `model.history.history`."""
    model.history = keras.callbacks.History()
    model.history.history = history


def _has_hooks(callback: Any, hooks: tuple[str, ...]) -> bool:
    """Batch hooks make the host wait for every step, so only those that do something count."""
    stock = keras.callbacks.ModelCheckpoint
    if isinstance(callback, stock) and callback.save_freq == "epoch":
        return overrides(callback, stock, *hooks)
    return overrides(callback, keras.callbacks.Callback, *hooks)


def check_callbacks(program: Program) -> None:
    spans_hosts = program.plan.sharding == "fsdp" and jax.process_count() > 1
    for callback in program.workload.job.callbacks:
        _check_callback(callback, spans_hosts)


def _check_callback(callback: Any, spans_hosts: bool) -> None:
    if spans_hosts and isinstance(callback, keras.callbacks.ModelCheckpoint):
        raise TpufitError(
            "bad-argument",
            "callbacks holds ModelCheckpoint, but the weights are split over several hosts.",
            "Remove it. EarlyStopping(restore_best_weights=True) keeps the best epoch.",
        )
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
