from pathlib import Path
from typing import Annotated

import typer

import tpufit
from tpufit.cli.reporting import JsonOption, reporting
from tpufit.cli.targets import load_job
from tpufit.errors import TpufitError
from tpufit.run_record import RunRecord


def export(
    run: Annotated[Path, typer.Argument(help="A run directory.")],
    bundle: Annotated[Path, typer.Argument(help="The folder to write.")],
    job: Annotated[
        str | None, typer.Option(help="file.py:job, for a model that its config cannot rebuild.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a float32 inference bundle, and check it against the trained model.

    Example: `tpufit export run bundle`
    """
    with reporting(as_json) as outcome:
        trained_from = RunRecord.read(run).target
        export_run = tpufit.export  # Selects the backend before a script can import Keras.
        try:
            written = export_run(run, bundle, job=load_job(job) if job else None)
        except TpufitError as error:
            if error.code != "cannot-rebuild" or trained_from is None:
                raise
            written = export_run(run, bundle, job=load_job(trained_from))
        outcome.fields = {"path": bundle, "files": list(written.files), "checks": written.checks}
        differences = ", ".join(f"{name} {value:.1e}" for name, value in written.checks.items())
        outcome.text = (
            f"Wrote {bundle}. Largest relative differences: {differences}.\n"
            f"Next: tpufit predict {bundle} INPUT --out submission.csv"
        )
