"""Open the data of a job, and settle the sizes that follow from it."""

from pathlib import Path

from tpufit.console import say
from tpufit.data.opening import open_source
from tpufit.data.python_data.base import PythonSource
from tpufit.data.python_data.cache import cached
from tpufit.data.python_data.stream import StreamSource
from tpufit.data.source import Source
from tpufit.errors import TpufitError
from tpufit.job import DefaultBatchSize, Job


def open_job_data(job: Job) -> tuple[Source, Source | None]:
    """The training and validation data, from the cache if the job has one."""
    data = _introduced(open_source(job.data), job, padding=job.cache is None)
    if data.endless and job.steps_per_epoch is None and job.cache is None:
        raise TpufitError(
            "endless-data",
            "The training data never ends, so neither would the first epoch.",
            "Pass steps_per_epoch, or make it stop after one pass over the examples.",
        )
    validation = None
    if job.validation is not None:
        validation = _introduced(open_source(job.validation, like=data), job, padding=False)
        if isinstance(validation, StreamSource):
            validation.require_end()
    if job.cache is not None:
        folder = Path(job.cache).expanduser()
        data = cached(data, folder / "data")
        validation = None if validation is None else cached(validation, folder / "validation")
    elif job.steps_per_epoch is None and data.steps_in_pass(batch_size_of(job, data)) is None:
        say("An epoch is one pass over the data. If that never ends, pass steps_per_epoch.")
    if data.batch_size not in (None, size := wanted_batch_size(job, data)):
        say(f"Regrouping batches of {data.batch_size} to the job's batch_size of {size}.")
    if data.resume_caveat:
        say(data.resume_caveat)
    return data, validation


def wanted_batch_size(job: Job, data: Source) -> int:
    """The job's batch size if someone chose it, or else that of the data's own batches."""
    if isinstance(job.batch_size, DefaultBatchSize) and data.batch_size:
        return data.batch_size
    return int(job.batch_size)


def batch_size_of(job: Job, data: Source) -> int:
    """Rows in a training batch: as wanted, or all the examples if they are fewer."""
    wanted = wanted_batch_size(job, data)
    return min(wanted, data.examples or wanted)


def _introduced(source: Source, job: Job, padding: bool) -> Source:
    if isinstance(source, PythonSource):
        say(source.describe(padding))
        if job.cache is None and (warning := source.describe_speed()):
            say(warning)
    return source
