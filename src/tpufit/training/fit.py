"""`fit`: start or resume a job in a run directory."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from tpufit.console import say
from tpufit.durations import Duration, parse_duration
from tpufit.errors import TpufitError, check_count, option
from tpufit.files import PathLike, read_manifest, write_json
from tpufit.findings import counted
from tpufit.job import Job, at_version
from tpufit.models.building import keeping_generators, resolve_precision
from tpufit.models.interface import Weights
from tpufit.models.stored import remember_builder, write_model
from tpufit.models.transfer import building_for, building_for_format
from tpufit.planning.planner import Choices, planned_program
from tpufit.program.plan import Plan
from tpufit.program.program import Program
from tpufit.program.workload import Workload
from tpufit.runs.record import CHECKPOINTS_FOLDER, FINAL_FOLDER, RUN_VERSION, SLIM_FILE, RunRecord
from tpufit.runtime.collector import collecting_seldom
from tpufit.runtime.setup import ensure_setup
from tpufit.scores import Metric, metric_named
from tpufit.storage import mirrors
from tpufit.storage.bucket_path import BucketPath
from tpufit.training import run_directory
from tpufit.training.best_epoch import keeping_best
from tpufit.training.callbacks import check_callbacks, may_change_first_trace
from tpufit.training.checkpoints import Checkpoints, Cursor
from tpufit.training.evaluation import MetricReset
from tpufit.training.frozen import FrozenWeights, require_same_base
from tpufit.training.hosts import explaining_lost_peers, from_every_host, is_first_host
from tpufit.training.identity import as_stored, identify, require_same, warn_of_edits
from tpufit.training.interruptions import SaveSchedule, StopRequest
from tpufit.training.loop import Loop
from tpufit.training.meter import Meter
from tpufit.training.probe import input_columns, probe_inputs, write_probe
from tpufit.training.reviewing import begin_notes, finish_notes
from tpufit.training.room import RunSizes, checkpoints_to_keep
from tpufit.training.run import Run
from tpufit.training.scoring import EpochScorer, Reading
from tpufit.training.starting import open_start, start_from, start_identity

_SLIM_VERSION = 1


def fit(
    job: Job,
    run_dir: PathLike,
    *,
    checkpoint_every: int | None = None,
    time_limit: Duration | None = None,
    resume_from: PathLike | None = None,
    profile: bool = False,
) -> Run:
    """Train `job` on every device, keeping checkpoints in `run_dir`. The same call resumes.

    SIGTERM and Ctrl-C save within a moment, then raise SystemExit(75) or KeyboardInterrupt.

    Example:
        run = tpufit.fit(job, "runs/first")
        run.history["loss"], run.evaluate((x_test, y_test)), run.predict(x_test)

    Args:
        run_dir: A local folder or a gs:// path.
        checkpoint_every: Steps between checkpoints. By default they are timed.
        time_limit: Save and return a run that is not `finished` after this long: seconds, or
            text such as "8h".
        resume_from: A run to continue, which is only read. It is used while `run_dir` has no
            checkpoint of its own.
        profile: Trace ten steps for XProf, into `run_dir`/tensorboard.
    """
    options = FitOptions(
        checkpoint_every=checkpoint_every,
        time_limit=time_limit,
        resume_from=resume_from,
        profile=profile,
    )
    run, stop = fit_until_stopped(job, run_dir, options)
    stop.pass_on()
    return run


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `fit`, and the `file.py:job` that the job came from, if any.

    Attributes:
        on_built: Sees the program before anything is written, and may refuse it.
        on_finished: Sees the finished run and its folder, which then gives up its checkpoints.
    """

    checkpoint_every: int | None = None
    time_limit: Duration | None = None
    resume_from: PathLike | None = None
    profile: bool = False
    target: str | None = None
    on_built: Callable[[Program], None] | None = None
    on_finished: Callable[[Run, Path, RunRecord], None] | None = None


class _Stores(NamedTuple):
    """The folders in which a run keeps arrays."""

    run_dir: Path
    program: Program
    frozen: FrozenWeights | None

    def open(self, name: str, **options: Any) -> Checkpoints:
        with run_directory.explaining_write_errors(self.run_dir):
            return Checkpoints(self.run_dir / name, self.program.variables, self.frozen, **options)

    def save_final(self, record: RunRecord) -> None:
        """Kept apart from the checkpoints, so that more epochs continue from where training was."""
        model, shardings = self.program.model, self.program.shardings
        weights = model.read(model.variables.weights, shardings.weights, donating=False)
        with self.open(FINAL_FOLDER, kept=1) as final:
            final.save_weights(record.step, weights)
        record.final_step = record.step

    def read_final(self, step: int) -> Weights:
        with self.open(FINAL_FOLDER, read_only=True) as final:
            return final.restore_weights(step, self.program.abstract_state().weights)


@keeping_generators()
def fit_until_stopped(job: Job, run_dir: PathLike, options: FitOptions) -> tuple[Run, StopRequest]:
    """`fit`, leaving it to the caller to act on a signal that stopped it."""
    if not isinstance(job, Job):
        raise TpufitError("bad-argument", f"job is {job!r:.200}.", "Pass a tpufit.Job.")
    if options.checkpoint_every is not None:
        check_count("checkpoint_every", options.checkpoint_every)
    limit = options.time_limit
    stop = StopRequest(None if limit is None else parse_duration("time_limit", limit))
    ensure_setup()
    with explaining_lost_peers(), run_directory.claimed(run_dir) as folder, Meter() as meter:
        with run_directory.origin_of(folder, options.resume_from) as origin:
            job, program, record = _open_run(job, folder, origin, options, meter)
        with stop:
            frozen = FrozenWeights.of_training(folder, record, program.model)
            stores = _Stores(folder, program, frozen)
            if (folder / SLIM_FILE).exists():
                return _reopen_slim(job, stores, record), stop
            run = _train(job, stores, record, options, stop, meter)
            if run.finished and options.on_finished:
                with run_directory.explaining_write_errors(folder):
                    options.on_finished(run, folder, record)
                    _slim(stores, record, job.epochs)
            return run, stop


@collecting_seldom()
def _open_run(
    job: Job, run_dir: Path, origin: Path, options: FitOptions, meter: Meter
) -> tuple[Job, Program, RunRecord]:
    """Build the job at the run's version, and write nothing until it is known to be the run's."""
    stored = run_directory.existing_record(run_dir)
    if stored and run_directory.failed_before_saving(run_dir, stored):
        stored = None  # Mending the data or the model is the way on, and nothing is lost by it.
    continued = stored if origin == run_dir else RunRecord.read(origin)
    records = {folder: one for folder, one in ((run_dir, stored), (origin, continued)) if one}
    asked = job
    if continued is not None:
        job = at_version(job, continued.recipe_version or 1)
    for folder, record in records.items():
        record.require_recipe_version(folder, job.recipe_version)
    before = Plan(**continued.plan) if continued else None
    precision = resolve_precision(job.precision, jax.devices()[0])
    start = open_start(job, run_dir, origin, continued)
    shapes = start.saved.shapes if start else continued.started_shapes if continued else ()
    with building_for(shapes), building_for_format(continued.version if continued else RUN_VERSION):
        workload, model = Workload.with_model(job, precision, pretrained=True)
    if start:
        start_from(start, model, workload)
    model.require_length(job.epochs, workload.steps_per_epoch)
    choices = Choices(job.sharding, job.microbatches)
    program = planned_program(model, workload, choices, before, meter.compiling)
    check_callbacks(job.callbacks, program)
    identity = identify(program) | start_identity(start, origin, continued)
    if (metric := _metric_of(job)) is not None:
        identity["metric"] = metric.name
    elif job.metric is not None:
        say(f"Warning: with no validation data, {option('metric')} has no epoch to choose.")
    for folder, record in records.items():
        require_same_base(folder, record, model)
        version = job.recipe_version if job is not asked else None
        current = as_stored(identity, record.identity, program)
        require_same(folder, record.identity, current, version)
    if continued is not None:
        warn_of_edits(origin, program.model)
    if options.on_built:
        options.on_built(program)
    record = continued or run_directory.new_record(program, identity, job.recipe_version)
    run_directory.require_free_names(run_dir, record)
    from_every_host(0)  # Every host has read the directory before the first one changes it.
    with run_directory.explaining_write_errors(run_dir):
        if is_first_host() and origin != run_dir:
            run_directory.copy_run(origin, run_dir)
        elif is_first_host() and stored is None:
            record.write(run_dir)
    record = run_directory.shared_record(run_dir)
    record.target = options.target or record.target
    record.plan = asdict(program.plan)
    if record.base and (found := model.base()) and record.base["name"] and found.base.name:
        record.base = asdict(found.base)  # It may have moved.
    remember_builder(record.id, job.model)
    return job, program, record


def _train(
    job: Job,
    stores: _Stores,
    record: RunRecord,
    options: FitOptions,
    stop: StopRequest,
    meter: Meter,
) -> Run:
    run_dir, program, _ = stores
    fresh_metrics = MetricReset(program)
    with stores.open(CHECKPOINTS_FOLDER) as checkpoints:
        if checkpoints.steps() and record.status != "finished":
            _begin_compiling(job, program, meter)
        resumed = checkpoints.restore_newest(program.abstract_state())
    if resumed:
        cursor = Cursor(**resumed.progress["cursor"])
        if _is_complete(record, cursor, job.epochs):
            program.model.write(resumed.state)
            step = record.final_step
            weights = resumed.state.weights if step is None else stores.read_final(step)
            program.model.load_weights(weights)
            return Run(run_dir, record, program, fresh_metrics)
        say(f"Resuming {mirrors.address(run_dir)} from step {cursor.step}")
    metric = _metric_of(job)
    callbacks = keeping_best(job.callbacks, metric)
    try:
        kept = checkpoints_to_keep(RunSizes.of(program, record.version, callbacks), run_dir)
    except TpufitError:
        if not resumed:  # A smaller job may then take the folder.
            record.status = "stopped"
            _write_record(run_dir, record)
        raise
    with stores.open(CHECKPOINTS_FOLDER, kept=kept) as checkpoints:
        record.status, record.final_step = "training", None
        _write_record(run_dir, record)
        _begin_compiling(job, program, meter)
        with run_directory.explaining_write_errors(run_dir), collecting_seldom():
            probed = probe_inputs(program)
            if is_first_host():
                write_model(run_dir, program.model, input_columns(program.workload.columns, probed))
            write_probe(run_dir, probed)
        mirrors.push(run_dir)
        schedule = SaveSchedule(options.checkpoint_every)
        notes = begin_notes(job, program, run_dir, record)
        constants = program.model.copied_weights()
        loop = Loop(
            program,
            job.epochs,
            callbacks,
            checkpoints,
            schedule,
            stop,
            fresh_metrics,
            resumed,
            meter,
            EpochScorer(program, Reading(run_dir, record), metric) if metric else None,
        )
        del resumed
        if program.model.copied_weights() != constants:  # A trace from before has the old ones.
            program.forget_traces(training=True)
        meter.begin(
            program, run_dir, record, loop.cursor, options.checkpoint_every, options.profile
        )
        record.status = "stopped"
        try:
            is_finished = loop.train()
            checkpoints.wait()
        except BaseException as error:
            if isinstance(error, TpufitError) and error.code == "nan-loss":
                record.status = "diverged"
            with contextlib.suppress(TpufitError):
                cursor = checkpoints.last_whole() if checkpoints.has_failed else loop.cursor
                _write_record(run_dir, record, cursor)
            raise
    _write_record(run_dir, record, loop.cursor)
    if not is_finished:
        cause = stop.reason or "another host"
        say(f"Stopped by {cause} and saved at step {record.step}. Run it again to continue.")
        return Run(run_dir, record, program, fresh_metrics)
    if loop.finish():
        stores.save_final(record)
    record.status = "finished"
    run = Run(run_dir, record, program, fresh_metrics)
    with run_directory.explaining_write_errors(run_dir):
        write_probe(run_dir, probed, run)
    _write_record(run_dir, record)
    with meter.phase("validation"):
        finish_notes(notes, program, run._state, run_dir, record, callbacks)
    from_every_host(0)  # No host may go on to use the run before it is written.
    return run


@collecting_seldom()
def _begin_compiling(job: Job, program: Program, meter: Meter) -> None:
    """Have the train step compile, or load from the cache, while the state is made or restored."""
    has_one_shape = not any(column.bucketed for column in program.workload.columns.values())
    if not has_one_shape or program.model.has_own_reset or may_change_first_trace(job.callbacks):
        return
    # A fault shows again at the first step, where the run's record takes note of it.
    with meter.tracing_ahead(program.train.name), contextlib.suppress(Exception):
        step, carried, batch, static = program.groups.call()
        step.begin_compiling(carried, batch, *static)


def _metric_of(job: Job) -> Metric | None:
    return None if job.metric is None or job.validation is None else metric_named(job.metric)


def _slim(stores: _Stores, record: RunRecord, epochs: int) -> None:
    """Keep one copy of the weights. A kill at any point leaves a run that can be finished."""
    run_dir = stores.run_dir
    if record.final_step is None:
        stores.save_final(record)
    _write_record(run_dir, record)
    from_every_host(0)
    if is_first_host():
        header = {"format": "tpufit-run", "version": _SLIM_VERSION}
        write_json(run_dir / SLIM_FILE, header | {"epochs": epochs})
        mirrors.push(run_dir)
    _drop_checkpoints(run_dir)


def _drop_checkpoints(run_dir: Path) -> None:
    if is_first_host():
        folder = run_dir / CHECKPOINTS_FOLDER
        shutil.rmtree(folder, ignore_errors=True)
        if url := BucketPath.of(mirrors.address(folder)):
            for name in url.objects():
                (url / name).delete()
    from_every_host(0)


def _reopen_slim(job: Job, stores: _Stores, record: RunRecord) -> Run:
    run_dir, program, _ = stores
    epochs = read_manifest(run_dir / SLIM_FILE, "run", _SLIM_VERSION, "").get("epochs")
    if job.epochs != epochs or record.final_step is None:
        raise TpufitError(
            "run-mismatch",
            f"{run_dir} is a finished fold of {epochs} epochs, and this job has {job.epochs}. It "
            "keeps its weights only, so it cannot go on.",
            f"Nothing was changed. Pass {option('epochs', epochs)}, or train into a new folder.",
        )
    _drop_checkpoints(run_dir)  # A kill may have left some.
    program.model.load_weights(stores.read_final(record.final_step))
    return Run(run_dir, record, program, MetricReset(program))


def _write_record(run_dir: Path, record: RunRecord, cursor: Cursor | None = None) -> None:
    if cursor is not None:
        record.step, record.history = cursor.step, cursor.history
    if is_first_host():
        with run_directory.explaining_write_errors(run_dir):
            record.write(run_dir)
        mirrors.push(run_dir)


def _is_complete(record: RunRecord, cursor: Cursor, epochs: int) -> bool:
    if record.status != "finished" or record.step != cursor.step:
        return False
    if cursor.stopped_by_callback:
        say(f"This run is finished: a callback stopped it after epoch {cursor.epoch}.")
    elif cursor.epoch >= epochs:
        done = counted(cursor.epoch, "epoch")
        say(f"This run is finished, after {done}. Ask for more to extend it.")
    return cursor.stopped_by_callback or cursor.epoch >= epochs
