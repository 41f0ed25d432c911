"""Examples a second of tpufit's loader against tuned tf.data, torch DataLoader and Grain.

    python benchmarks/loader.py --data DATA [jpeg pixels dense binary tokens dicom]

Needs tensorflow-cpu, torch, grain and pydicom. Each library runs in a process of its own, one after
the other, on the same content in a warm cache. Exits with 1 if a target is missed.
"""

import offline  # noqa: F401

# isort: split
import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from loader_contenders import CONTENDERS, CORES
from loader_workloads import WORKLOADS, prepare

import tpufit

WINDOWS = 3


def examples_a_second(batches, batch_size, seconds):
    """The median of a few windows, after one that warms up."""
    rates = []
    next(batches)
    for _ in range(1 + WINDOWS):
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds / WINDOWS:
            # Parallel workers deliver in bursts.
            for _ in range(CORES):
                next(batches)
            count += CORES * batch_size
        rates.append(count / elapsed)
    return statistics.median(rates[1:])


def time_ways(library, name, folder, seconds):
    batch_size = WORKLOADS[name].batch_size
    ways = CONTENDERS[library](name, folder, batch_size)
    return {way: examples_a_second(start(), batch_size, seconds) for way, start in ways.items()}


def memcpy_bytes_a_second():
    """Every core copies 4 MiB pieces from a large array into a reused batch."""
    source = np.ones((128, 4 << 20), np.uint8)

    def copy(core):
        target = np.ones((8, 4 << 20), np.uint8)
        started = time.perf_counter()
        for number in range(1024):
            target[number % 8] = source[(37 * number + 64 * core) % 128]
        return 1024 * (4 << 20) / (time.perf_counter() - started)

    with ThreadPoolExecutor(CORES) as pool:
        return sum(pool.map(copy, range(CORES)))


def first_epoch_rate(name, folder):
    """On a dataset just opened, where every block is still to be verified."""
    batch_size, count = WORKLOADS[name].batch_size, len(tpufit.Dataset(folder / "packed"))
    [start] = CONTENDERS["tpufit"](name, folder, batch_size, is_verified=False).values()
    started, batches = time.perf_counter(), start()
    for _ in range(count // batch_size):
        batch = next(batches)
    rate = count // batch_size * batch_size / (time.perf_counter() - started)
    return rate, sum(array[0].nbytes for array in batch.values())


def warm_the_cache(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                while file.read(1 << 22):
                    pass


def compare(name, folder, options):
    workload, rates = WORKLOADS[name], {}
    for library in options.libraries:
        warm_the_cache(folder)
        command = [sys.executable, __file__, name, "--folder", folder.parent, "--child", library]
        command += ["--seconds", str(options.seconds)]
        child = subprocess.run(command, capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"{library} failed:\n{child.stderr}")
        for way, rate in json.loads(child.stdout.splitlines()[-1]).items():
            print(f"  {library:8} {way:40} {rate:12,.1f} examples/s", flush=True)
            # Packing bits by hand is other stored content, so it is shown but not compared.
            if "by hand" not in way:
                rates[library] = max(rate, rates.get(library, 0))
    own = rates.pop("tpufit")
    warm_the_cache(folder / "packed")
    first, example_bytes = first_epoch_rate(name, folder)
    memcpy = memcpy_bytes_a_second()
    ratio = own / max(rates.values()) if rates else float("nan")
    print(
        f"{workload.title}: {ratio:.2f} times the fastest peer (target {workload.target}); "
        f"first epoch {first:,.0f} examples/s; {own * example_bytes / 1e9:.1f} GB/s, "
        f"{own * example_bytes / memcpy:.0%} of memcpy's {memcpy / 1e9:.1f} GB/s",
        flush=True,
    )
    return not ratio < workload.target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, help="holds flowers/ and dicom_t1_brain/series/")
    parser.add_argument("--folder", type=Path, help="keeps the prepared content between runs")
    parser.add_argument("--seconds", type=float, default=1.8, help="timed for each way")
    parser.add_argument("--libraries", nargs="+", default=list(CONTENDERS))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        [name] = options.workloads
        print(json.dumps(time_ways(options.child, name, options.folder / name, options.seconds)))
        return
    met = []
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(options.folder or scratch, name)
            if not folder.exists():
                prepare(name, folder, options.data or parser.error("--data is needed"))
                os.sync()
            met.append(compare(name, folder, options))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
