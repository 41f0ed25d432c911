"""The training loop. The host queues steps and waits only for ones that are several steps old."""

import copy
import dataclasses
import math
import time
from collections import deque
from typing import Any

import jax

from tpufit.errors import EXIT_NEGATIVE_VERDICT, TpufitError
from tpufit.program.program import Program
from tpufit.program.state import read_variables, write_variables
from tpufit.runtime.keras_internals import refresh_derived_state
from tpufit.training.callback_state import CallbackMemory
from tpufit.training.callbacks import Callbacks
from tpufit.training.checkpoints import Checkpoints, Snapshot
from tpufit.training.epoch_display import EpochDisplay
from tpufit.training.evaluation import MetricReset, evaluate, plain_logs
from tpufit.training.prefetch import Prefetcher
from tpufit.training.save_schedule import SaveSchedule

_STEPS_IN_FLIGHT = 2
_SECONDS_BETWEEN_LOOKS = 0.25


@dataclasses.dataclass
class Cursor:
    """How far a run has come. `step` counts all steps, and so fixes the data that comes next."""

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    stopped_by_callback: bool = False
    history: dict[str, list[Any]] = dataclasses.field(default_factory=dict)


class Loop:
    """Trains from the start, or from `resumed`, to the end of the job's last epoch."""

    def __init__(
        self,
        program: Program,
        checkpoints: Checkpoints,
        schedule: SaveSchedule,
        fresh_metrics: MetricReset,
        resumed: Snapshot | None,
    ) -> None:
        self._program, self._checkpoints, self._schedule = program, checkpoints, schedule
        self._workload, self._model = program.workload, program.model
        self._fresh_metrics = fresh_metrics
        self._callbacks = Callbacks(program)
        self.cursor = Cursor(**resumed.progress["cursor"]) if resumed else Cursor()
        self._saved_step = self.cursor.step
        self._health = program.health_at(self.cursor.step)
        self._model.stop_training = False
        if resumed:
            self._resume(resumed)
        else:
            state = read_variables(program.variables, program.shardings)
            self._state = self._callbacks.notify("on_train_begin", state, {})
            self._memory = CallbackMemory(self._callbacks.all)

    def train(self) -> None:
        """Run the remaining epochs and save. The model holds the state however this ends."""
        workload, job, cursor = self._workload, self._workload.job, self.cursor
        layout = self._program.placement.batch_layout(workload.batch_size)
        stream = workload.data.shuffled(layout, job.seed, cursor.step, job.augment)
        try:
            with Prefetcher(stream, self._program.placement) as batches:
                while cursor.epoch < job.epochs and not cursor.stopped_by_callback:
                    self._run_epoch(batches)
            self._save()
        finally:
            write_variables(self._program.variables, self._state)

    def finish(self) -> bool:
        """Let the optimizer and callbacks settle the final weights; tell whether they changed."""
        variables, before = self._program.variables, self._state
        self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
        state = read_variables(variables, self._program.shardings, before)
        last_logs = {name: values[-1] for name, values in self.cursor.history.items()}
        after = self._callbacks.notify("on_train_end", state, last_logs)
        same = jax.tree.map(lambda old, new: old is new, before.weights, after.weights)
        return not all(jax.tree.leaves(same))

    def _resume(self, snapshot: Snapshot) -> None:
        """Let callbacks open what they need, then undo whatever else those hooks did again."""
        self._state = snapshot.state
        write_variables(self._program.variables, self._state)
        refresh_derived_state(self._model)
        self._callbacks.notify("on_train_begin", self._state, {})
        self._memory = CallbackMemory(self._callbacks.all)
        remembered = snapshot.progress["callbacks"]
        self._memory.rewind_csv_logs(remembered, self.cursor.epoch)
        self._memory.restore(remembered, snapshot.callback_arrays)
        if self.cursor.step_in_epoch:
            self._callbacks.notify("on_epoch_begin", self._state, self.cursor.epoch, {})
            self._memory.restore(remembered, snapshot.callback_arrays)

    def _run_epoch(self, batches: Prefetcher) -> None:
        cursor, workload = self.cursor, self._workload
        if cursor.step_in_epoch == 0:
            self._state = self._state._replace(metrics=self._fresh_metrics())
            self._notify("on_epoch_begin", cursor.epoch, {})
        display = EpochDisplay(
            cursor.epoch,
            workload.job.epochs,
            workload.steps_per_epoch,
            cursor.step_in_epoch,
            workload.batch_size,
        )
        with display.progress:
            logs = plain_logs(self._run_steps(batches, display))
            display.show(cursor.step_in_epoch, logs)
        self._require_finite_loss()
        if workload.validation is not None:
            self._notify("on_test_begin", {})
            state = self._state._replace(metrics=self._fresh_metrics())
            results = evaluate(
                self._program, state, workload.validation, self._callbacks.around_test_batch
            )
            self._notify("on_test_end", results)
            logs |= {f"val_{name}": value for name, value in results.items()}
        self._notify("on_epoch_end", cursor.epoch, logs)
        logs = {name: _as_json(value) for name, value in logs.items()}
        for name, value in logs.items():
            cursor.history.setdefault(name, []).append(value)
        display.summarise(logs)
        cursor.epoch, cursor.step_in_epoch = cursor.epoch + 1, 0
        cursor.stopped_by_callback = bool(self._model.stop_training)
        if self._schedule.is_due(cursor.step, at_epoch_end=True):
            self._save()

    def _run_steps(self, batches: Prefetcher, display: EpochDisplay) -> dict[str, Any]:
        """Run the rest of the epoch's steps and return the last one's logs."""
        cursor, callbacks, train = self.cursor, self._callbacks, self._program.train
        in_flight: deque[dict[str, Any]] = deque()
        next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        while True:
            batch, index, compiles = next(batches), cursor.step_in_epoch, len(train.executables)
            if callbacks.per_train_batch:
                self._state = callbacks.notify_batch("on_train_batch_begin", self._state, index, {})
            (self._state, self._health), logs = train(
                (self._state, self._health), batch.arrays, batch.rows
            )
            cursor.step += 1
            cursor.step_in_epoch += 1
            if len(train.executables) != compiles:
                display.restart_clock(index)
            if callbacks.per_train_batch:
                self._state = callbacks.notify_batch("on_train_batch_end", self._state, index, logs)
            # The last step is saved only once its epoch is complete.
            if cursor.step_in_epoch == self._workload.steps_per_epoch or self._model.stop_training:
                return logs
            in_flight.append(logs)
            if len(in_flight) > _STEPS_IN_FLIGHT:
                # Bounds the batches that queued steps keep alive; the devices stay busy meanwhile.
                finished = jax.block_until_ready(in_flight.popleft())
                if time.monotonic() >= next_look:
                    self._look_at(finished, display, cursor.step_in_epoch - len(in_flight))
                    next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            if self._schedule.is_due(cursor.step, at_epoch_end=False):
                self._save()

    def _look_at(self, finished: dict[str, Any], display: EpochDisplay, done: int) -> None:
        logs = plain_logs(finished)
        display.show(done, logs)
        if any(type(value) is float and not math.isfinite(value) for value in logs.values()):
            self._require_finite_loss()

    def _notify(self, hook: str, *arguments: Any) -> None:
        self._state = self._callbacks.notify(hook, self._state, *arguments)

    def _save(self) -> None:
        if self.cursor.step == self._saved_step:
            return
        self._require_finite_loss()
        if not self._program.is_sound(self._state):
            raise self._diverged(f"The weights hold NaN or infinity after step {self.cursor.step}")
        started = time.monotonic()
        remembered, arrays = self._memory.capture()
        progress = {"cursor": copy.deepcopy(vars(self.cursor)), "callbacks": remembered}
        self._checkpoints.save(self.cursor.step, Snapshot(self._state, progress, arrays))
        self._saved_step = self.cursor.step
        self._schedule.saved(time.monotonic() - started)

    def _require_finite_loss(self) -> None:
        taken, finite = jax.device_get(self._health)
        if finite != taken:
            where = f"step {finite + 1}, in epoch {self.cursor.epoch + 1}"
            raise self._diverged(f"The loss turned NaN or infinite at {where}")

    def _diverged(self, what: str) -> TpufitError:
        kept = f"The last good checkpoint, of step {self._saved_step}, is kept."
        return TpufitError(
            "nan-loss",
            f"{what}. {kept if self._saved_step else 'No checkpoint had been saved yet.'}",
            "Look for NaN in the data and labels outside the model's classes; "
            "then lower the learning rate or set clipnorm on the optimizer.",
            EXIT_NEGATIVE_VERDICT,
        )


def _as_json(value: Any) -> Any:
    """Callbacks may add anything to the logs, and the history has to survive a checkpoint."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float) else str(value)
