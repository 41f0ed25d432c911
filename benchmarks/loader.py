"""Examples a second of tpufit's loader against tuned tf.data, torch DataLoader and Grain.

    python benchmarks/loader.py --data DATA [jpeg pixels dense binary tokens dicom]

Needs tensorflow-cpu, torch, grain and pydicom. The libraries take turns on the same content in a
warm cache, and the median of the rounds' ratios is reported. `jpeg` and `tokens` have targets, and
it exits with 1 if one is missed.
"""

import offline  # noqa: F401

# isort: split
import argparse
import gc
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

ROUNDS = 5


def examples_a_second(batches, batch_size, seconds):
    """After a third as long to warm up."""
    next(batches)
    for window in (seconds / 3, seconds):
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < window:
            # Parallel workers deliver in bursts.
            for _ in range(CORES):
                next(batches)
            count += CORES * batch_size
    return count / elapsed


def serve(library, name, folder, seconds):
    """Name the library's ways, and then time each one that is asked for."""
    batch_size = WORKLOADS[name].batch_size
    ways = CONTENDERS[library](name, folder, batch_size)
    print(json.dumps(list(ways)), flush=True)
    for line in sys.stdin:
        rate = examples_a_second(ways[line.strip()](), batch_size, seconds)
        gc.collect()
        print(rate, flush=True)


class Contender:
    """A library in a process of its own, which is idle between its turns."""

    def __init__(self, library, name, folder, seconds):
        command = [sys.executable, __file__, name, "--folder", folder.parent, "--child", library]
        self.process = subprocess.Popen(
            [*command, "--seconds", str(seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def answer(self):
        return json.loads(self.process.stdout.readline() or sys.exit("A contender failed."))

    def rate(self, way):
        print(way, file=self.process.stdin, flush=True)
        return self.answer()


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
    """On a dataset just opened, where every block is still to be verified, and decoded."""
    batch_size, count = WORKLOADS[name].batch_size, len(tpufit.Dataset(folder / "packed"))
    [start] = CONTENDERS["tpufit"](name, folder, batch_size, is_warm=False).values()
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


def race(name, folder, options):
    """Find each library's fastest way, then let those take turns. Gives the rates of each round."""
    contenders = {lib: Contender(lib, name, folder, options.seconds) for lib in CONTENDERS}
    ways, fastest = {library: c.answer() for library, c in contenders.items()}, {}
    warm_the_cache(folder)
    for library, contender in contenders.items():
        tried = {way: contender.rate(way) for way in ways[library]}
        for way, rate in tried.items():
            print(f"  tried {library:8} {way:36} {rate:12,.1f}", flush=True)
        if tried:
            fastest[library] = max(tried, key=tried.get)
    rounds = [
        {lib: contenders[lib].rate(way) for lib, way in fastest.items()} for _ in range(ROUNDS)
    ]
    for contender in contenders.values():
        contender.process.communicate()
    return rounds


def compare(name, folder, options):
    workload, rounds = WORKLOADS[name], race(name, folder, options)
    rates = {library: statistics.median(r[library] for r in rounds) for library in rounds[0]}
    print("  examples/s:", ", ".join(f"{library} {rate:,.0f}" for library, rate in rates.items()))
    own = rates.pop("tpufit")
    first, example_bytes = first_epoch_rate(name, folder)
    memcpy = memcpy_bytes_a_second()
    print(
        f"  first epoch {first:,.0f} examples/s; then {own * example_bytes / 1e9:.1f} GB/s, "
        f"{own * example_bytes / memcpy:.0%} of memcpy's {memcpy / 1e9:.1f} GB/s"
    )
    peer = max(rates, key=rates.get)
    ratios = sorted(turn["tpufit"] / turn[peer] for turn in rounds)
    ratio, target = statistics.median(ratios), workload.target
    spread = f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
    aim = f"; the target is {target}" if target else ""
    print(f"{workload.title}: {ratio:.2f} times {peer} {spread}{aim}", flush=True)
    return not target or ratio >= target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, help="holds flowers/ and dicom_t1_brain/series/")
    parser.add_argument("--folder", type=Path, help="keeps the prepared content between runs")
    parser.add_argument("--seconds", type=float, default=0.6, help="timed in each turn")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        [name] = options.workloads
        serve(options.child, name, options.folder / name, options.seconds)
        return
    met = []
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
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
