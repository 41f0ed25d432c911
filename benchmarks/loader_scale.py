"""Memory and time to pack 128³ volumes and feed one epoch, for 300 and for 3,000 of them (12 GB).

    python benchmarks/loader_scale.py [--folder SCRATCH]

Needs Linux and 26 GB of free disk. The source is a memmap of noise, which cannot be compacted.
Exits with 1 if a target is missed.
"""

import offline  # noqa: F401

# isort: split
import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tpufit

MOST_ANONYMOUS_BYTES = 1.5e9
MOST_TIME_RATIO = 12


def write_source(path, count):
    noise = np.random.default_rng(0).integers(0, 4096, (128, 128, 128), np.uint16)
    with path.open("wb") as file:
        for number in range(count):
            file.write((noise + np.uint16(number)).data)
        os.fsync(file.fileno())


def pack_and_feed(folder, count):
    x = np.memmap(folder / "source", np.uint16, "r", shape=(count, 128, 128, 128))
    pack = tpufit.pack  # Imports it before the clock starts.
    started, cpu_before = time.perf_counter(), time.process_time()
    dataset = pack((x, np.arange(count)), folder / f"packed-{count}")
    packed, seen = time.perf_counter(), set()
    batches = dataset.batches(10, seed=0)
    for _ in range(count // 10):
        batch = next(batches)
        assert np.array_equal(batch["x"][:, -1, -1, -1] - batch["y"], [x[0, -1, -1, -1]] * 10)
        seen.update(batch["y"].tolist())
    assert len(seen) == count
    epoch, cpu = time.perf_counter() - packed, time.process_time() - cpu_before
    print(json.dumps({"pack": packed - started, "epoch": epoch, "cpu": cpu}))


def measure(folder, count):
    """Run in a process of its own, whose anonymous memory is read every 5 ms."""
    command = [sys.executable, __file__, "--folder", folder, "--child", str(count)]
    child, peak = subprocess.Popen(command, stdout=subprocess.PIPE), 0
    while child.poll() is None:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
            peak = max(peak, 1024 * int(found[1]))
        time.sleep(0.005)
    seconds = json.loads(child.communicate()[0])
    print(
        f"{count:,} volumes: pack {seconds['pack']:.1f} s, first epoch {seconds['epoch']:.2f} s, "
        f"{seconds['cpu']:.1f} CPU s, peak anonymous memory {peak / 1e6:,.0f} MB",
        flush=True,
    )
    return seconds["pack"] + seconds["epoch"], peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where the scratch files go")
    parser.add_argument("--volumes", type=int, default=3000)
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        pack_and_feed(options.folder, options.child)
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        write_source(Path(scratch, "source"), options.volumes)
        large, peak = measure(scratch, options.volumes)
        small, _ = measure(scratch, options.volumes // 10)
    print(f"Ten times the examples took {large / small:.1f} times the time.")
    sys.exit(peak > MOST_ANONYMOUS_BYTES or large / small > MOST_TIME_RATIO)


if __name__ == "__main__":
    main()
