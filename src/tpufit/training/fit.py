"""`fit`: start or resume a job in a run directory."""

import contextlib
import dataclasses
import uuid
from pathlib import Path
from typing import Any

import jax

from tpufit.console import announce, say
from tpufit.data.columns import columns_to_json
from tpufit.errors import TpufitError, check_count
from tpufit.files import PathLike
from tpufit.job import Job
from tpufit.program.building import build_model, model_precision, resolve_precision
from tpufit.program.plan import Plan
from tpufit.program.program import Program
from tpufit.program.state import write_variables
from tpufit.program.workload import Workload
from tpufit.run_record import (
    CHECKPOINTS_FOLDER,
    FINAL_FOLDER,
    MODEL_FILE,
    PROBE_FILE,
    RUN_FILE,
    RunRecord,
)
from tpufit.runtime.keras_internals import refresh_derived_state
from tpufit.runtime.setup import ensure_setup
from tpufit.training.checkpoints import Checkpoints
from tpufit.training.evaluation import MetricReset
from tpufit.training.identity import identify, require_same
from tpufit.training.loop import Cursor, Loop
from tpufit.training.model_record import remember_builder, write_architecture, write_probe
from tpufit.training.run import Run
from tpufit.training.save_schedule import SaveSchedule


def fit(
    job: Job,
    run_dir: PathLike,
    *,
    checkpoint_every: int | None = None,
    time_limit: float | str | None = None,
) -> Run:
    """Train `job` on every device, keeping checkpoints in `run_dir`. The same call resumes.

    Example:
        run = tpufit.fit(job, "runs/first")
        run.history["loss"], run.evaluate((x_test, y_test)), run.predict(x_test)

    Args:
        checkpoint_every: Steps between checkpoints. By default they are timed.
        time_limit: Save and return after this long: seconds, or a string such as "8h".
    """
    return fit_target(job, Path(run_dir), None, checkpoint_every, time_limit)


def fit_target(
    job: Job,
    run_dir: Path,
    target: str | None,
    checkpoint_every: int | None,
    time_limit: float | str | None,
) -> Run:
    """`fit`, noting that the job can be loaded again from `target`, a `file.py:job`."""
    if not isinstance(job, Job):
        raise TpufitError("bad-argument", f"job is {job!r:.200}.", "Pass a tpufit.Job.")
    if checkpoint_every is not None:
        check_count("checkpoint_every", checkpoint_every)
    stored = _existing_record(run_dir)
    ensure_setup()
    program = _build_program(job, stored)
    identity = identify(program)
    if stored is not None:
        require_same(run_dir, stored.identity, identity)
    record = stored or _start_run(run_dir, program, identity)
    record.target = target or record.target
    remember_builder(record.id, job.model)
    fresh_metrics = MetricReset(program)

    with Checkpoints(run_dir / CHECKPOINTS_FOLDER) as checkpoints:
        step = checkpoints.latest_step()
        resumed = None if step is None else checkpoints.restore(step, program.abstract_state())
        if resumed and _is_complete(record, Cursor(**resumed.progress["cursor"]), job):
            write_variables(program.variables, resumed.state)
            _load_final_weights(run_dir, record, program)
            return Run(run_dir, record, program, fresh_metrics)
        if resumed:
            say(f"Resuming {run_dir} from step {step}")
        record.status, record.final_step = "training", None
        record.write(run_dir)
        write_architecture(run_dir, program.model)
        write_probe(run_dir, program)
        loop = Loop(program, checkpoints, SaveSchedule(checkpoint_every), fresh_metrics, resumed)
        del resumed
        try:
            loop.train()
        except TpufitError as error:
            record.status = "diverged" if error.code == "nan-loss" else "stopped"
            raise
        finally:
            checkpoints.wait()
            record.step, record.history = loop.cursor.step, loop.cursor.history
            record.write(run_dir)

    if loop.finish():
        # Kept apart, so that more epochs continue from the weights that training reached.
        with Checkpoints(run_dir / FINAL_FOLDER, kept=1) as final:
            final.save_weights(record.step, _values(program.variables.weights))
        record.final_step = record.step
    record.status = "finished"
    run = Run(run_dir, record, program, fresh_metrics)
    write_probe(run_dir, program, run)
    record.write(run_dir)
    return run


def _values(variables: Any) -> Any:
    return jax.tree.map(lambda variable: variable.value, variables)


def _existing_record(run_dir: Path) -> RunRecord | None:
    if (run_dir / RUN_FILE).exists():
        return RunRecord.read(run_dir)
    ours = (CHECKPOINTS_FOLDER, FINAL_FOLDER, MODEL_FILE, PROBE_FILE, "dataset.json", "bundle.json")
    in_the_way = [run_dir] if run_dir.is_file() else [run_dir / name for name in ours]
    for path in filter(Path.exists, in_the_way):
        raise TpufitError(
            "output-exists",
            f"{run_dir} is not a tpufit run, and {path} is in the way of starting one.",
            "Nothing was changed. Train into another folder.",
        )
    return None


def _build_program(job: Job, stored: RunRecord | None) -> Program:
    workload = Workload.of(job)
    model = build_model(
        workload, resolve_precision(job.precision, jax.devices()[0]), pretrained=True
    )
    plan = Plan(sharding="fsdp" if job.sharding == "fsdp" else "data")
    return Program(model, workload, jax.devices(), plan, _announce_compile)


def _announce_compile(name: str, shapes: str) -> contextlib.AbstractContextManager[None]:
    return announce(f"Compiling the {name}")


def _start_run(run_dir: Path, program: Program, identity: dict[str, Any]) -> RunRecord:
    workload = program.workload
    record = RunRecord(
        id=uuid.uuid4().hex,
        identity=identity,
        columns=columns_to_json(workload.columns),
        features=workload.data.features,
        classes=list(workload.data.classes) if workload.data.classes else None,
        plan=dataclasses.asdict(program.plan),
        precision=model_precision(program.model),
    )
    run_dir.mkdir(parents=True, exist_ok=True)
    record.write(run_dir)
    return record


def _is_complete(record: RunRecord, cursor: Cursor, job: Job) -> bool:
    if record.status != "finished" or record.step != cursor.step:
        return False
    if cursor.stopped_by_callback:
        say(f"This run is finished: a callback stopped it after epoch {cursor.epoch}.")
    elif cursor.epoch >= job.epochs:
        say(f"This run is finished, after {cursor.epoch} epochs. Ask for more to extend it.")
    return cursor.stopped_by_callback or cursor.epoch >= job.epochs


def _load_final_weights(run_dir: Path, record: RunRecord, program: Program) -> None:
    if record.final_step is not None:
        with Checkpoints(run_dir / FINAL_FOLDER, read_only=True) as final:
            weights = final.restore_weights(record.final_step, program.abstract_state().weights)
        write_variables(program.variables.weights, weights)
    refresh_derived_state(program.model)
