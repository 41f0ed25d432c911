"""How fast a step could be at best, and whether the job's input keeps up with that."""

import contextlib
import math
import threading
import time
from dataclasses import dataclass
from typing import Literal

from tpufit.data.augmentations import steps_of
from tpufit.data.loader import MOST_THREADS
from tpufit.data.lock_time import Cost
from tpufit.data.python_data.readers import OneShot
from tpufit.data.python_data.sources import PythonSource
from tpufit.data.source import BatchLayout
from tpufit.findings import Finding, counted
from tpufit.hardware.catalogue import Slice
from tpufit.hardware.detection import usable_cores
from tpufit.models.interface import array_bytes
from tpufit.planning.compilation import Compilation
from tpufit.planning.search import Footprint
from tpufit.program.workload import Workload
from tpufit.runs.verdicts import LOCK_SECONDS_WORTH_A_PROCESS, MOST_ADVISED_PROCESSES, processes_fix

_MEASURING_SECONDS, _PATIENCE_SECONDS = 2.0, 30.0
_ENOUGH_BATCHES = 200
_LARGEST_MEASURED_BATCH = 64 << 20
# Real steps take longer than the bound, and the host needs some milliseconds to start one.
_SHORTFALL_WORTH_A_WARNING = 2.0
_SHORTEST_REAL_STEP_SECONDS = 0.005
_GAIN_WORTH_PROCESSES = 1.5
# What the smallest TPU machine, a v5e-1, has.
_HOST_CORES_PER_CHIP = 24


@dataclass(frozen=True)
class Speed:
    """A lower bound on step time, and the input that it would take.

    Attributes:
        needed_examples_per_second: On each host, to feed steps as short as the bound.
        input_examples_per_second: What the job's data and augmentation deliver on this machine.
    """

    step_seconds_bound: float
    bound_by: Literal["compute", "memory"]
    needed_examples_per_second: float
    input_examples_per_second: float


def roofline(
    train: Compilation, footprint: Footprint, parts: int, tpu: Slice, rows: int, delivered: float
) -> Speed:
    """`parts` is how often the step's loop runs, if `train` counts its body once."""
    # The compiler counts a loop's body once, and the optimizer's update is outside the loop.
    update = min(train.traffic_bytes, 2 * (footprint.weights + footprint.optimizer))
    traffic = update + (train.traffic_bytes - update) * parts
    compute = train.flops * parts / tpu.generation.flops
    memory = traffic / tpu.generation.bandwidth
    seconds = max(compute, memory, 1e-9)
    bound_by: Literal["compute", "memory"] = "compute" if compute > memory else "memory"
    return Speed(seconds, bound_by, rows / tpu.hosts / seconds, delivered)


def input_rate(workload: Workload) -> float:
    """Examples a second from the training stream; at most that, if not even one batch came."""
    data = workload.data
    if isinstance(data, PythonSource) and isinstance(data.reader, OneShot):
        # Reading on would use up what training needs, so the first look has to do.
        sample = data.profile.sample
        return len(sample.items) * (data.batch_size or 1) / max(sample.seconds, 1e-9)
    example = sum(array_bytes(column.shape, column.dtype) for column in workload.columns.values())
    rows = max(1, min(workload.batch_size, _LARGEST_MEASURED_BATCH // max(1, example)))
    times: list[float] = []
    errors: list[Exception] = []

    def read() -> None:
        batches = workload.data.shuffled(
            BatchLayout.whole(rows), workload.seed, 0, workload.augment
        )
        with contextlib.ExitStack() as stack:
            stack.callback(getattr(batches, "close", lambda: None))
            try:
                for _ in batches:
                    times.append(time.perf_counter())
                    is_long_enough = times[-1] - times[0] >= _MEASURING_SECONDS
                    is_late = times[-1] - started >= _PATIENCE_SECONDS
                    if is_long_enough or is_late or len(times) > _ENOUGH_BATCHES:
                        return
            except Exception as error:  # Raised again by the caller.
                errors.append(error)

    # In a thread, because one batch of a slow source can take minutes.
    started, reader = time.perf_counter(), threading.Thread(target=read, daemon=True)
    reader.start()
    reader.join(_PATIENCE_SECONDS)
    if errors:
        raise errors[0]
    if len(seen := times[:]) < 2:
        return rows / ((seen[0] if seen else time.perf_counter()) - started)
    # The first half may come out of a buffer that was filled in advance.
    half = seen[(len(seen) - 1) // 2 :]
    return rows * (len(half) - 1) / max(half[-1] - half[0], 1e-9)


def host_cores(tpu: Slice | None) -> int:
    """Of a host of `tpu`, or with None of this machine."""
    if tpu is None:
        return usable_cores()
    return max(usable_cores(), _HOST_CORES_PER_CHIP * tpu.chips // tpu.hosts)


def gain_on_host(cost: Cost | None, cores: int, processes: int | None = None) -> float:
    """How much faster than on this machine's threads the input could be on `cores`."""
    if cost is None:
        return 1.0
    there = cost.speedup(min(cores, MOST_THREADS))
    if processes:
        there = min(cores, processes, 2 * cost.seconds / LOCK_SECONDS_WORTH_A_PROCESS)
    return max(1.0, there / cost.speedup(min(usable_cores(), MOST_THREADS)))


def input_findings(speed: Speed, workload: Workload, cores: int) -> list[Finding]:
    """`cores` are those of the host that will train."""
    shortfall = speed.needed_examples_per_second / speed.input_examples_per_second
    loading = shortfall * speed.step_seconds_bound
    bearable = _SHORTFALL_WORTH_A_WARNING * max(
        speed.step_seconds_bound, _SHORTEST_REAL_STEP_SECONDS
    )
    if loading < bearable:
        return []
    # One example of a slower source might take minutes.
    cost = workload.feed.cost(_MEASURING_SECONDS) if speed.input_examples_per_second > 1 else None
    gain = gain_on_host(cost, cores, workload.loader_processes)
    if cost is None and (workload.loader_processes or _is_built_in(workload)):
        gain = max(1.0, min(cores, workload.loader_processes or MOST_THREADS) / usable_cores())
    if loading / gain < bearable:
        return []
    message = (
        f"On this machine the input delivers {speed.input_examples_per_second:,.0f} examples "
        f"a second, so a batch takes {loading * 1000:,.0f} ms to load. The TPU could be "
        f"through it in {speed.step_seconds_bound * 1000:,.2f} ms, and would then wait "
        f"{math.floor(100 - 100 / shortfall)}% of the time."
    )
    fix = (
        'Decode once with `tpufit pack` or Job(cache="cache"), store uint8, and keep augment '
        "light. A TPU host has many more cores, which helps only input that runs in parallel."
    )
    if cost is not None:
        message += (
            f" {cost.serial_share:.0%} of the loading holds a lock, and the host's "
            f"{counted(cores, 'core')} could make it {gain:,.1f} times as fast."
        )
        advised = gain_on_host(cost, cores, MOST_ADVISED_PROCESSES)
        if workload.feed.suits_processes and advised >= _GAIN_WORTH_PROCESSES * gain:
            fix = processes_fix(cores)
    return [Finding("input-bound", message, fix)]


def _is_built_in(workload: Workload) -> bool:
    homes = [getattr(step, "__module__", "") for step in steps_of(workload.augment)]
    is_ours = all(home.startswith("tpufit.") for home in homes)
    return is_ours and not isinstance(workload.data, PythonSource)
