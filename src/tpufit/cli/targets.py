"""TARGET: `file.py:job`, or a packed dataset, which gets the recipe for its kind of data."""

import dataclasses
import importlib.util
import sys
from pathlib import Path
from typing import Any

from tpufit.errors import TpufitError
from tpufit.job import Job


def split_script(target: str) -> tuple[Path, str] | None:
    """The file and the name in it, if `target` is a script. The name is `job` by default."""
    file, _, name = (f"{target}:job" if target.endswith(".py") else target).rpartition(":")
    return (Path(file).resolve(), name) if file.endswith(".py") else None


def load_job(target: str, **options: Any) -> Job:
    """Call `setup` first. Options that are None keep the job's or the recipe's own value."""
    options = {name: value for name, value in options.items() if value is not None}
    if script := split_script(target):
        return dataclasses.replace(_job_in_script(*script), **options)
    from tpufit.data.dataset import Dataset
    from tpufit.recipes.photos import photos

    return photos(Dataset(target), **options)


def _job_in_script(file: Path, name: str) -> Job:
    # Not under its own name, which may be that of an imported module.
    spec = importlib.util.spec_from_file_location(f"tpufit_target_{file.stem}", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise TpufitError("bad-target", f"{file} does not exist.", "Pass file.py:job.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    spec.loader.exec_module(module)
    job = getattr(module, name, None)
    if callable(job):
        job = job()
    if not isinstance(job, Job):
        jobs = [key for key, value in vars(module).items() if isinstance(value, Job)]
        raise TpufitError(
            "bad-target",
            f"{name} in {file} is {'not defined' if job is None else type(job).__name__}.",
            "Name a tpufit.Job, or a function that returns one."
            + (f" The file has: {', '.join(jobs)}." if jobs else ""),
        )
    return job
