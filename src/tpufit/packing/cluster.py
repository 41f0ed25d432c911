"""Other machines to pack on: a Dask cluster, or any executor of the standard library's kind."""

import contextlib
import io
import logging
import pickle
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from tpufit.console import explaining_wait, say
from tpufit.errors import (
    EXIT_RESUMABLE,
    TpufitError,
    bad_argument,
    import_extra,
    names_flags,
    naming_flags,
    option,
)
from tpufit.packing.workers import map_in_order

_PURPOSE = "Packing on a cluster"
_CONNECT_SECONDS = 10
_SECONDS_BEFORE_NOTICE = 30
# A task carries its tokenizer and its texts, and the scheduler holds all that is submitted.
_MOST_SUBMITTED_BYTES = 512 << 20
_KEPT = "The finished shards are kept: run the same command again to continue."

Result = TypeVar("Result")


class Errand(Generic[Result]):
    """A call for another machine, which must find the files that it names as they are here."""

    def __init__(self, call: Callable[..., Result]) -> None:
        self._sizes: dict[str, int | None] = {}
        pickler = pickle.Pickler(content := io.BytesIO())
        pickler.dispatch_table = {type(Path()): self._note}
        pickler.dump(call)
        self._call = content.getvalue()

    def __call__(self, *arguments: Any) -> Result:
        try:
            return pickle.loads(self._call)(*arguments)
        finally:
            self._require_files()

    def _note(self, path: Path) -> tuple[Any, ...]:
        """Paths are sent absolute, since a worker was started in another folder."""
        if (name := str(path.absolute())) not in self._sizes:
            self._sizes[name] = _size_of(path)
        return Path, (name,)

    def _require_files(self) -> None:
        """A disk that is not mounted must not pass for bad files, which could be skipped."""
        for name, size in self._sizes.items():
            if size is not None and _size_of(Path(name)) != size:
                raise TpufitError(
                    "not-shared",
                    f"A worker does not see the file that this machine has as {name}.",
                    "Mount the source at the same path on every machine; for a bucket, with "
                    "gcsfuse. If the file has just changed, run the same command again.",
                )


class Workers(NamedTuple):
    """An executor or, without one, `size` threads or `processes` of this machine."""

    executor: Any
    size: int = 1
    processes: bool = False

    def run(
        self, tasks: Iterable[Callable[[], Result]]
    ) -> Generator[tuple[int, Result], None, None]:
        """Each task's number and result, as they come. Of several errors, the first task's."""
        sent = (pickle.dumps((names_flags(), task)) for task in tasks)
        if self.executor is not None:
            yield from _run_unordered(self.executor, sent)
            return
        with contextlib.closing(map_in_order(_perform, sent, self.size, self.processes)) as each:
            yield from enumerate(each)

    def run_in_order(self, tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        early, due = {}, 0
        for number, result in self.run(tasks):
            early[number] = result
            while due in early:
                yield early.pop(due)
                due += 1


def cluster_option() -> str:
    return option("executor", flag="--scheduler")


@contextlib.contextmanager
def connected(executor: Any) -> Iterator[Any]:
    """An executor for a scheduler's address or a Dask client. Anything else stays as it is."""
    if not (executor is None or isinstance(executor, str) or hasattr(executor, "submit")):
        fix = "Pass a Dask scheduler's address, a distributed.Client or a futures Executor."
        raise bad_argument(cluster_option(), executor, fix)
    with contextlib.ExitStack() as stack:
        if isinstance(executor, str):
            executor = stack.enter_context(_client_at(executor))
        if hasattr(executor, "get_executor"):
            if not executor.nthreads():
                say("The cluster has no worker yet. Packing will wait for one.")
            # Its advice on large tasks is for those who wrote them.
            quiet = {"distributed.admin.large-graph-warning-threshold": _MOST_SUBMITTED_BYTES}
            stack.enter_context(import_extra("dask", "dask", _PURPOSE).config.set(quiet))
            # Dask would otherwise answer a task from the memory of an earlier pack.
            executor = executor.get_executor(pure=False)
        yield executor


def _size_of(path: Path) -> int | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _perform(content: bytes) -> Any:
    flags, task = pickle.loads(content)
    with naming_flags(flags):
        return task()


def _run_unordered(executor: Any, tasks: Iterable[bytes]) -> Iterator[tuple[int, Any]]:
    """Dask gives a lost worker's task to another."""
    pending: dict[Future[Any], tuple[int, int]] = {}

    def finished() -> Iterator[tuple[int, Any]]:
        with explaining_wait("Waiting for the cluster", after=_SECONDS_BEFORE_NOTICE):
            done = wait(pending, return_when=FIRST_COMPLETED).done
        for future in sorted(done, key=pending.__getitem__):
            number = pending.pop(future)[0]
            if isinstance(future.exception(), TpufitError):
                # A local pack would meet an earlier task's error first, and may act on it.
                for later in [each for each in pending if pending[each][0] > number]:
                    later.cancel()
                    del pending[later]
                while pending:
                    yield from finished()
            yield number, future.result()

    try:
        for number, task in enumerate(tasks):
            pending[executor.submit(_perform, task)] = number, len(task)
            while sum(size for _, size in pending.values()) > _MOST_SUBMITTED_BYTES:
                yield from finished()
        while pending:
            yield from finished()
    except (TpufitError, MemoryError):
        raise
    except Exception as error:  # An executor passes on whatever went wrong on another machine.
        raise _failure(error) from error
    finally:
        for future in pending:
            future.cancel()


def _failure(error: Exception) -> TpufitError:
    name = type(error).__name__
    if isinstance(error, BrokenExecutor) or name == "KilledWorker":
        return TpufitError(
            "worker-died",
            "The workers that tried one shard died: out of memory, or in a decoder.",
            f"{_KEPT} If it stops again, give each worker more memory.",
        )
    if isinstance(error, CancelledError | ConnectionError) or name == "ClosedClientError":
        return TpufitError("cluster-unreachable", "The cluster went away.", _KEPT, EXIT_RESUMABLE)
    return TpufitError(
        "cluster-failed",
        f"The cluster could not pack a shard: {name}: {str(error).strip():.300}",
        f"Check that the scheduler and every worker have this machine's tpufit and extras. {_KEPT}",
    )


@contextlib.contextmanager
def _client_at(address: str) -> Iterator[Any]:
    distributed = import_extra("distributed", "dask", _PURPOSE)
    example = "Pass the address that the scheduler printed, such as tcp://127.0.0.1:8786."
    try:
        distributed.comm.get_address_host_port(address)
    except (ValueError, NotImplementedError):
        raise bad_argument(cluster_option(), address, example) from None
    # Dask logs a traceback for each failure that it then raises.
    with distributed.utils.silence_logging_cmgr(logging.CRITICAL):
        try:
            with explaining_wait(f"Connecting to {address}"):
                client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, RuntimeError) as error:
            raise TpufitError(
                "cluster-unreachable",
                f"No Dask scheduler answered at {address}: {error}",
                f"Check that it is running. {example}",
            ) from error
        with contextlib.closing(client):
            yield client
