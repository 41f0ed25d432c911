"""Find a job's faults on this machine, before it has cost any time on a TPU."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tpufit.cloud.fleet import Fleet
from tpufit.cloud.jobs import CloudJob
from tpufit.console import announce, say
from tpufit.errors import EXIT_BAD_INPUT, EXIT_NEGATIVE_VERDICT, TpufitError


def check_jobs(fleet: Fleet, jobs: Sequence[CloudJob], flags: Sequence[str]) -> None:
    """Run `tpufit check`, which takes `flags`, on the shipped copy: a missing file shows now."""
    distinct: dict[tuple[object, ...], CloudJob] = {}
    for job in jobs:
        distinct.setdefault(
            (*job.arguments(fleet.shipment.root, flags), *job.environment.items()), job
        )
    with tempfile.TemporaryDirectory(prefix="tpufit-check-") as scratch:
        fleet.shipment.unpack(Path(scratch))
        for number, job in enumerate(distinct.values(), 1):
            with announce(f"Checking {job.name} for a {fleet.tpu} ({number} of {len(distinct)})"):
                _check(fleet, job, job.arguments(fleet.shipment.root, flags), Path(scratch))


def _check(fleet: Fleet, job: CloudJob, arguments: list[str], folder: Path) -> None:
    result = subprocess.run(
        [sys.executable, "-m", "tpufit", "check", *arguments, f"--tpu={fleet.tpu}", "--json"],
        cwd=folder / "code",
        env={**os.environ, "PYTHONPATH": str(folder / "library"), **job.environment},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    try:
        report = dict(json.loads(result.stdout.splitlines()[-1]))
    except (IndexError, ValueError, TypeError):
        trace = "\n".join(result.stderr.splitlines()[-12:]).replace(f"{folder}/code/", "")
        report = {"error": {"code": "bad-job", "message": f"it could not be loaded:\n{trace}"}}
    problems = [one for one in report.get("findings", ()) if one.get("severity") != "note"]
    if "error" in report:
        left_out = fleet.shipment.left_out
        hint = f"These were not shipped: {summarise(left_out)}." if left_out else ""
        raise _rejection(job, [report["error"]], EXIT_BAD_INPUT, hint)
    if report["verdict"] in ("does_not_fit", "cannot_compile"):
        verdict = {"code": report["verdict"].replace("_", "-"), "message": report["verdict"]}
        raise _rejection(job, problems or [verdict], EXIT_NEGATIVE_VERDICT)
    if report["verdict"] == "unknown":
        say(f"Warning: whether {job.name} fits could not be told on this machine.")
    for problem in problems:
        say(f"Warning: {job.name}: {problem['message']} {problem.get('fix', '')}")


def _rejection(
    job: CloudJob, problems: list[dict[str, str]], exit_code: int, hint: str = ""
) -> TpufitError:
    fixes = [*(problem.get("fix") for problem in problems), hint]
    return TpufitError(
        problems[0]["code"],
        f"{job.name}: " + "\n".join(problem["message"] for problem in problems),
        "\n".join([*filter(None, fixes), "No TPU was asked for. --no-check skips this step."]),
        exit_code,
    )


def summarise(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
