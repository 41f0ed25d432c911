"""Work on every core, with results in order and only a few of them in memory."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import TypeVar

from tpufit.data.loader import usable_cores
from tpufit.errors import TpufitError

Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_A_WORKER = 2
# Decoding and resampling hold several copies of an example, some of them as floats.
_COPIES_A_TASK = 8
_SHARE_OF_MEMORY = 0.5


def workers_for(task_bytes: int) -> int:
    """A worker for each core, or fewer if their tasks would not fit in memory together."""
    if not hasattr(os, "sysconf"):
        return usable_cores()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fitting = int(memory * _SHARE_OF_MEMORY / (_COPIES_A_TASK * max(task_bytes, 1)))
    return max(1, min(usable_cores(), fitting))


def map_in_order(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int, processes: bool
) -> Generator[Result, None, None]:
    pool = _process_pool(workers) if processes and workers > 1 else ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) >= _TASKS_A_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor as error:
        raise TpufitError(
            "worker-died",
            "A process that was decoding files died: out of memory, or in a decoder.",
            "Run the same command again to continue. If it stops at the same place, look there.",
        ) from error
    finally:
        for future in pending:
            future.cancel()
        pool.shutdown()


def _process_pool(workers: int) -> Executor:
    # Unlike multiprocessing, loky neither forks JAX's threads nor runs the user's script again.
    from joblib.externals.loky import ProcessPoolExecutor

    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return ProcessPoolExecutor(
        workers, initializer=_die_with_parent, initargs=(os.getpid(),), env=one_thread
    )


def _die_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
