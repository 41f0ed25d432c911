from pathlib import Path
from typing import Annotated

import typer

import tpufit
from tpufit.cli.reporting import JsonOption, reporting
from tpufit.cli.targets import load_job, split_script
from tpufit.errors import EXIT_RESUMABLE


def train(
    target: Annotated[str, typer.Argument(help="file.py:job, or a packed dataset.")],
    out: Annotated[Path, typer.Option(help="The run directory.")],
    epochs: Annotated[int | None, typer.Option(min=1, help="The epoch to stop after.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Examples a step, over all devices.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(help="Steps between checkpoints; by default they are timed.")
    ] = None,
    time_limit: Annotated[
        str | None, typer.Option(help="Save and exit with 75 after this long, as in 8h or 90m.")
    ] = None,
    require: Annotated[
        str | None, typer.Option(help="Fail unless running on this: tpu, gpu or cpu.")
    ] = None,
    simulate: Annotated[int | None, typer.Option(help="Use N virtual CPU devices.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Train on every device. The same command resumes; more epochs extend a finished run.

    Example: `tpufit train packed --out run --epochs 10`
    """
    with reporting(as_json) as outcome:
        machine = tpufit.setup(require=require, simulate=simulate)
        from tpufit.training.fit import fit_target

        job = load_job(target, epochs=epochs, batch_size=batch_size)
        script = split_script(target)
        origin = f"{script[0]}:{script[1]}" if script else None
        run = fit_target(job, out, origin, checkpoint_every, time_limit)
        outcome.fields = {
            "path": out,
            "finished": run.finished,
            "step": run.step,
            "history": run.history,
            "machine": vars(machine),
        }
        if run.finished:
            outcome.text = f"Finished at step {run.step}.\nNext: tpufit export {out} bundle"
        else:
            outcome.text = f"Stopped at step {run.step}. The same command continues."
            outcome.exit_code = EXIT_RESUMABLE
