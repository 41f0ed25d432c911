"""Measure one call of `fit`: its phases, its compiles, its memory and its errors."""

import contextlib
import dataclasses
import functools
import math
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import jax

from tpufit.console import announce, explaining_wait, say
from tpufit.data.arrays import ArraySource
from tpufit.data.dataset import Dataset
from tpufit.data.lock_time import LockProbe
from tpufit.doctor.logs import diagnose_log
from tpufit.errors import TpufitError, quoted
from tpufit.findings import render
from tpufit.hardware.catalogue import generation_of
from tpufit.planning.compilation import Compilation
from tpufit.planning.estimate.peaks import train_estimate
from tpufit.planning.search import WAITING_BATCHES
from tpufit.program.program import Program
from tpufit.runs.record import RunRecord
from tpufit.runs.timings import Compile, SourceKind
from tpufit.training.checkpoints import Cursor
from tpufit.training.grouping import Group, Grouper
from tpufit.training.hosts import is_first_host
from tpufit.training.prefetch import DeviceBatch, Prefetcher
from tpufit.training.run_journal import TENSORBOARD_FOLDER, Journal
from tpufit.training.stopwatch import Stopwatch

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
            say(
                f"Traced {self._steps} steps. "
                f"To view: pip install xprof && xprof {quoted(self._folder)}"
            )
        elif self._steps == 0:
            say("Warning: no trace is captured, since tracing begins with the second step.")


_MOST_CURVE_POINTS = 400
_LONGEST_ERROR = 20_000
_DEVICE_STATISTICS = {
    "device_peak": "peak_bytes_in_use",
    "device_reserved": "peak_bytes_reserved",
    "device_limit": "bytes_limit",
}


class Meter(Stopwatch):
    """Use it in a `with` block around the whole call. Nothing is written before `begin`."""

    def __init__(self) -> None:
        super().__init__()
        self._journal: Journal | None = None
        self._profile: Profile | None = None
        self._batches: Prefetcher | None = None
        self._grouper: Grouper | None = None
        self._is_training = False
        self._curve_stride = 1
        self._traced_ahead: dict[str, float] = {}
        self._probe: LockProbe | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._probe:
            self._probe.stop()
        if isinstance(error, Exception):
            _explain(error)
        if not self._is_training:
            return
        self._is_training = False
        if self._profile:
            self._profile.stop()
        self.session.ending = self._record.status
        if isinstance(error, Exception):
            is_ours = isinstance(error, TpufitError)
            said = str(error) if is_ours else f"{type(error).__name__}: {error}"
            self.session.error = said[:_LONGEST_ERROR]
            self.session.ending = "diverged" if self._record.status == "diverged" else "failed"
        self._update()
        self.warn(is_final=True)
        if self._journal:
            self._journal.write(self._cursor.history, is_final=True)
            self._journal.announce()

    def begin(
        self,
        program: Program,
        run_dir: Path,
        record: RunRecord,
        cursor: Cursor,
        checkpoint_every: int | None,
        profile: bool,
    ) -> None:
        """Training is about to start from `cursor`, which the loop keeps up to date."""
        self._program, self._record, self._cursor = program, record, cursor
        self._is_training = True
        session, workload = self.session, program.workload
        session.first_step = session.last_step = cursor.step
        session.compiles = [c._replace(step=cursor.step) for c in session.compiles]
        session.device_kind, session.devices = jax.devices()[0].device_kind, jax.device_count()
        session.hosts, session.checkpoint_every = jax.process_count(), checkpoint_every
        session.source_kind, session.is_augmented = (
            _source_kind(workload.data),
            workload.augment is not None,
        )
        if workload.feed.suits_processes and not workload.loader_processes:
            self._probe = LockProbe(locks=workload.feed.locks, when=lambda: self.current == "steps")
        session.gathering_layers = sorted({x.kind for x in program.model.layers if x.resamples})
        if is_first_host():
            self._journal = Journal(run_dir, record, session, cursor.history)
            self._profile = Profile(run_dir) if profile else None
            self._update()
            self._journal.write(cursor.history, is_final=True)
        self.switch("other")

    @contextlib.contextmanager
    def compiling(self, name: str, shapes: str) -> Iterator[None]:
        """The `CompileWatcher` of a program. A compile within another is part of that."""
        if self.current == "compile":
            yield
            return
        earlier = [c.shapes for c in self.session.compiles if c.name == name]
        tracing = self._traced_ahead.pop(name, 0)
        with self.phase("compile"), announce(f"Compiling the {name}", tracing):
            if not self.session.compiles:
                say("  Until that ends, a busy CPU and idle devices are normal.")
            elif earlier and shapes not in earlier:
                say(f"  These shapes are new: {shapes}")
            started = perf_counter() - tracing
            yield
            step = self._cursor.step if self._is_training else 0
            self.session.compiles.append(Compile(name, shapes, perf_counter() - started, step))

    @contextlib.contextmanager
    def tracing_ahead(self, name: str) -> Iterator[None]:
        """The time counts towards that step's next compile."""
        started = perf_counter() - self._traced_ahead.get(name, 0)
        with self.phase("compile"), explaining_wait(f"Tracing the {name}"):
            yield
        self._traced_ahead[name] = perf_counter() - started

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        """Around the steps of one epoch."""
        if self._journal:
            self._journal.log_epochs(self._cursor.history, is_final=False)
        self.begin_epoch()
        with self.phase("steps"):
            yield
        self.end_epoch()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        before = self.totals.checkpoint
        with self.phase("checkpoint"):
            yield
        self.session.saves += 1
        self.session.slowest_save = max(self.session.slowest_save, self.totals.checkpoint - before)
        self._update()
        if self._journal:
            self._journal.write(self._cursor.history, is_final=False)

    @property
    def is_profiling(self) -> bool:
        return self._profile is not None

    def grouper_of(self, batches: Prefetcher) -> Grouper:
        self._grouper = Grouper(self._program, functools.partial(self.next_batch, batches))
        return self._grouper

    def next_batch(self, batches: Prefetcher) -> DeviceBatch:
        if batches is not self._batches:
            # The first batch waits for files to open and buffers to fill.
            self._batches = batches
            with self.phase("startup"):
                return next(batches)
        started = perf_counter()
        batch = next(batches)
        self.totals.input_wait += perf_counter() - started
        return batch

    def train(self, carried: Any, group: Group) -> Any:
        """One call of the program's train step."""
        self.totals.step_count += group.steps
        self.totals.examples += group.steps * group.rows
        if perf_counter() < self.sample_at:
            return group.step(carried, group.arrays, group.rows)
        if self._profile and self.totals.step_count > 1:
            with self.phase("other"):
                is_tracing = self._profile.advance(carried)
            if is_tracing:
                return group.step(carried, group.arrays, group.rows)
            self._profile = None
        return self._timed_step(carried, group)

    def _timed_step(self, carried: Any, group: Group) -> Any:
        train, arrays, rows, steps, _ = group
        lag = self.before_sample(carried, arrays)
        self.session.batch_bytes = sum(array.nbytes for array in group.one_batch.values())
        compiles, compiling, started = len(train.executables), self.totals.compile, perf_counter()
        result = jax.block_until_ready(train(carried, arrays, rows))
        seconds = perf_counter() - started - (self.totals.compile - compiling)
        is_new = len(train.executables) != compiles
        self.add_sample(seconds / steps, lag / steps, self.totals.step_count == 1 or is_new)
        with self.phase("other"):
            if self.totals.step_count == 1:
                self._inspect(train.executable(result[0], arrays, rows), group)
            self._add_to_curve(result[1].get("loss"), self._cursor.step + steps)
            self._update()
            if self.totals.step_count == 1:
                self._estimate(group)
            self.warn(is_final=False)
            if self._journal:
                self._journal.write(self._cursor.history, is_final=False)
        return result

    def _update(self) -> None:
        self.switch(self.current)
        session, totals = self.session, self.totals
        session.last_step = self._cursor.step
        if self._batches and self._grouper:
            totals.batches, totals.source, totals.transfer = self._batches.timing
            totals.transfer += self._grouper.transfer_seconds
            session.slowest_batch = self._batches.slowest_batch
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        session.memory["host_peak"] = peak if sys.platform == "darwin" else peak * 1024
        session.lock_share = (self._probe and self._probe.share) or 0.0
        try:
            device = device_statistics()
        except jax.errors.JaxRuntimeError:
            return  # The error that broke the device is the one to show.
        for name, key in _DEVICE_STATISTICS.items():
            if key in device:
                session.memory[name] = int(device[key])

    def _inspect(self, executable: Any, group: Group) -> None:
        """Ask the compiler about the step. A backend or a cached program may have no answer."""
        memory = self.session.memory
        with contextlib.suppress(NotImplementedError, jax.errors.JaxRuntimeError):
            if sizes := executable.memory_analysis():
                memory["step_arguments"] = int(sizes.argument_size_in_bytes)
                memory["step_temporaries"] = int(sizes.temp_size_in_bytes)
                step = Compilation.of(executable, jax.default_backend(), in_detail=False)
                one_batch = sum(a.addressable_shards[0].data.nbytes for a in group.arrays.values())
                memory["compiler_peak"] = (step.peak_bytes or 0) + WAITING_BATCHES * one_batch
            if generation_of(self.session.device_kind):
                flops = float((executable.cost_analysis() or {}).get("flops", 0))
                self.session.step_flops = flops if flops > 0 else None

    def _estimate(self, group: Group) -> None:
        """Put `check`'s estimate beside the real figures, on a device that reports those."""
        memory, program = self.session.memory, self._program
        if "device_limit" not in memory or not self._journal:
            return
        try:
            call = program.train_call()._replace(batch=group.one_batch, static=(group.rows,))
            estimate = train_estimate(program, call, memory["device_limit"])
        except Exception as error:  # A figure for the record is not worth a run.
            say(f"Warning: the run's record gets no estimate of memory: {error!r:.200}")
            return
        memory["estimate"] = estimate.best
        memory["estimate_low"], memory["estimate_high"] = estimate.low, estimate.high

    def _add_to_curve(self, loss: Any, step: int) -> None:
        curve = self.session.curve
        if loss is None or loss.shape or (curve and step < curve[-1][0] + self._curve_stride):
            return
        if math.isfinite(value := float(jax.device_get(loss))):
            curve.append([step, float(f"{value:.5g}")])
        if len(curve) > _MOST_CURVE_POINTS:
            del curve[1::2]
            self._curve_stride = int(curve[-1][0] - curve[0][0]) // len(curve)


def device_statistics() -> dict[str, int]:
    """Empty on a CPU."""
    return jax.local_devices()[0].memory_stats() or {}


def _source_kind(source: Any) -> SourceKind:
    while hasattr(source, "parent"):
        source = source.parent
    if isinstance(source, Dataset):
        return "packed"
    return "arrays" if isinstance(source, ArraySource) else "python"


def _explain(error: Exception) -> None:
    """Add what tpufit knows to the traceback. The error's type and text stay as they are."""
    original = error.__cause__ if isinstance(error, TpufitError) else error
    findings = [
        dataclasses.replace(finding, message=finding.message.partition("\n")[0])
        for finding in diagnose_log(f"{type(original).__name__}: {original}")
        if finding.code != getattr(error, "code", None)
    ]
    note = f"\ntpufit recognises this error.\n{render(findings)}"
    if findings and isinstance(error, TpufitError):
        error.fix += f"\n{note}"  # The command line prints no traceback.
    elif findings:
        error.add_note(note)
