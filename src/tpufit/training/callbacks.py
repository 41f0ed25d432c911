"""Run Keras callbacks beside a loop that keeps its state outside the model."""

import contextlib
import copy
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import keras

from tpufit.console import say
from tpufit.errors import TpufitError
from tpufit.findings import some_of
from tpufit.models.interface import Logs, State
from tpufit.program.program import Program
from tpufit.training.evaluation import Step, plain_logs
from tpufit.training.hosts import is_first_host

_TRAIN_BATCH_HOOKS = (
    "on_batch_begin",
    "on_batch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
)
_HOOKS_BEFORE_A_STEP = (
    "set_model",
    "set_params",
    "on_train_begin",
    "on_epoch_begin",
    "on_batch_begin",
    "on_train_batch_begin",
)
_WRITERS = (keras.callbacks.CSVLogger, keras.callbacks.ModelCheckpoint)
_TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


class Callbacks:
    """A job's callbacks. Each method that takes the state returns it as the callbacks left it."""

    def __init__(self, program: Program, callbacks: Sequence[Any], epochs: int) -> None:
        self.all = list(callbacks) if is_first_host() else _for_other_hosts(callbacks)
        self._program, self._model, self._are_any = program, program.model, bool(callbacks)
        for callback in self.all:
            callback.set_model(program.model.native)
            callback.set_params(
                {"epochs": epochs, "steps": program.workload.steps_per_epoch, "verbose": 0}
            )
        self.per_train_batch = [c for c in self.all if _has_hooks(c, _TRAIN_BATCH_HOOKS)]
        self._per_test_batch = [c for c in self.all if _has_hooks(c, _TEST_BATCH_HOOKS)]
        self._functions = self._model.own_functions() if callbacks else (None, None)
        self._settings = self._model.settings() if callbacks else {}

    def notify(self, hook: str, state: State, *arguments: Any) -> State:
        """Call a hook that comes at most once an epoch, with the model up to date."""
        if not self._are_any:
            return state
        self._model.write(state)
        is_split = self._program.plan.sharding != "data"
        with self._model.whole_weights_on_host() if is_split else contextlib.nullcontext():
            for callback in self.all:
                getattr(callback, hook)(*arguments)
        if hook != "on_train_end":
            self._settle_steps(hook)
            self._settle_settings(hook)
        return self._program.read_state(state)

    def notify_batch(self, hook: str, state: State, index: int, logs: dict[str, Any]) -> State:
        """Call a batch hook. Updating the model is slow, so it happens on demand."""
        plain = plain_logs(logs)
        self._model.offer(state)
        try:
            for callback in (
                self._per_test_batch if hook in _TEST_BATCH_HOOKS else self.per_train_batch
            ):
                getattr(callback, hook)(index, plain)
        finally:
            was_read = self._model.withdraw()
        if not was_read:
            return state
        self._settle_steps(hook)
        return self._program.read_state(state)

    def around_test_batch(self, index: int, state: State, step: Step) -> tuple[State, Logs, bool]:
        if self._per_test_batch:
            state = self.notify_batch("on_test_batch_begin", state, index, {})
        state, logs = step(state)
        if self._per_test_batch:
            state = self.notify_batch("on_test_batch_end", state, index, logs)
        return state, logs, self._model.stop_evaluating

    def _settle_steps(self, hook: str) -> None:
        """Follow a request for new steps, or refuse it: the old ones would go on in silence."""
        if self._model.was_reconfigured():
            raise TpufitError(
                "bad-argument",
                f"In {hook}, a callback compiled the model again or changed which layers train.",
                "Train in two stages: fit, change and compile run.model, "
                "then fit Job(model=run.model, ...) in a new folder.",
            )
        before, self._functions = self._functions, self._model.own_functions()
        trains_anew = self._functions[0] is not before[0]
        if trains_anew and hook != "on_train_begin":  # Only that hook is repeated on resuming.
            raise TpufitError(
                "bad-argument",
                f"In {hook}, a callback replaced the train function, as "
                "make_train_function(force=True) does. A resumed run could not repeat that.",
                "Keep what changes in a variable, from add_weight(trainable=False), and assign to "
                "it in the callback. That needs no new compile.",
            )
        if trains_anew or self._functions[1] is not before[1]:
            self._program.forget_traces(training=trains_anew)

    def _settle_settings(self, hook: str) -> None:
        """Keras traces at the first step, so what is set before that counts."""
        now = self._model.settings()
        changed = [name for name, old in self._settings.items() if now.get(name, old) != old]
        if not changed:
            return
        is_in_time = hook == "on_train_begin" and self._model.reads_settings
        if is_in_time or not self._program.train.executables:
            self._program.forget_traces(training=True)
        if is_in_time:
            self._settings = now
            return
        say(
            f"Warning: Python attributes changed during training: {some_of(changed)}. The training "
            "step keeps the values that it was compiled with. Keep such a value in a variable or "
            "buffer, and assign to it through the callback's `self.model`."
        )
        self._settings = {name: old for name, old in self._settings.items() if name not in changed}

    def close_logs(self) -> None:
        """Training that stops early gets no `on_train_end`, yet must not leave files open."""
        for callback in self.all:
            if isinstance(callback, keras.callbacks.CSVLogger):
                keras.callbacks.CSVLogger.on_train_end(callback)


def _for_other_hosts(callbacks: Sequence[Any]) -> list[Any]:
    """TensorBoard computes with arrays that span the hosts, so each must run it, or one waits."""
    kept = [callback for callback in callbacks if not isinstance(callback, _WRITERS)]
    for place, callback in enumerate(kept):
        if isinstance(callback, keras.callbacks.TensorBoard):
            twin = kept[place] = copy.copy(callback)
            twin.log_dir = tempfile.mkdtemp(prefix="tpufit-tensorboard-")
            weakref.finalize(twin, shutil.rmtree, twin.log_dir, ignore_errors=True)
    return kept


def _has_hooks(callback: Any, hooks: tuple[str, ...]) -> bool:
    """Batch hooks make the host wait for every step, so only those that do something count."""
    saver = keras.callbacks.ModelCheckpoint
    saves_by_epoch = isinstance(callback, saver) and callback.save_freq == "epoch"
    idle = saver if saves_by_epoch else keras.callbacks.Callback
    return any(
        hook in vars(callback) or getattr(type(callback), hook) is not getattr(idle, hook)
        for hook in hooks
    )


def may_change_first_trace(callbacks: Sequence[Any]) -> bool:
    """Whether code of the user's runs before the first step. It may set what a trace reads."""
    hooks = [getattr(callback, hook) for callback in callbacks for hook in _HOOKS_BEFORE_A_STEP]
    homes = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
    return bool(homes - {"keras", "tpufit"})


def check_callbacks(callbacks: Sequence[Any], program: Program) -> None:
    spans_hosts = program.plan.sharding == "fsdp" and jax.process_count() > 1
    for callback in callbacks:
        _check_callback(callback, spans_hosts)
        is_saver = isinstance(callback, keras.callbacks.ModelCheckpoint)
        if is_saver and not callback.save_weights_only and not program.model.can_save_itself:
            raise TpufitError(
                "bad-argument",
                "callbacks holds ModelCheckpoint, but a PyTorch model has no .keras file.",
                "Remove it. EarlyStopping(restore_best_weights=True) keeps the best epoch, and "
                "run.state_dict() gives its weights.",
            )


def _check_callback(callback: Any, spans_hosts: bool) -> None:
    if spans_hosts and isinstance(callback, keras.callbacks.ModelCheckpoint):
        raise TpufitError(
            "bad-argument",
            "callbacks holds ModelCheckpoint, but the weights are split over several hosts.",
            "Remove it. EarlyStopping(restore_best_weights=True) keeps the best epoch.",
        )
    is_board = isinstance(callback, keras.callbacks.TensorBoard)
    if spans_hosts and is_board and (callback.histogram_freq or callback.embeddings_freq):
        raise TpufitError(
            "bad-argument",
            "callbacks holds a TensorBoard that reads weights, which are split over several hosts.",
            "Leave out its histogram_freq and embeddings_freq.",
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
