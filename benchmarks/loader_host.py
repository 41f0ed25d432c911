"""What would limit the loader on a TPU host: time under the interpreter lock, and the transfer.

    python benchmarks/loader_host.py --data DATA [sampler lock processes transfer]

`lock` samples each built-in path on one thread, as `tpufit check` does, and `sampler` tries that on
work whose time under the lock is known. `processes` races threads and `loader_processes` on an
augmentation in plain Python. `transfer` feeds binary volumes to the devices as bytes and as
float32. Needs Linux. Exits with 1 if the sampler is off by a third, or if photos that need no
decoding hold the lock for 20 µs to be cropped, resized or mirrored.
"""

import offline  # noqa: F401

# isort: split
import argparse
import hashlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import simplejpeg
from loader_workloads import SIDE

import tpufit
from tpufit.augment import Compose, RandomFlip, RandomResizedCrop
from tpufit.data.feeding import Feed
from tpufit.data.lock_time import cost_of
from tpufit.data.presets import augmentation_of
from tpufit.data.source import BatchLayout
from tpufit.hardware.detection import usable_cores
from tpufit.store.encoded_images import EncodedImage
from tpufit.store.kept_images import LIMIT_VARIABLE
from tpufit.store.writer import DatasetWriter

CROP = Compose(RandomResizedCrop(SIDE), RandomFlip())
TARGET_SECONDS, MOST_SAMPLING_ERROR = 20e-6, 1 / 3
ROUNDS = 3


def packed(folder, name, arrays):
    rows = len(next(iter(arrays.values())))
    with DatasetWriter(folder / name) as writer:
        writer.add_rows(arrays | {"y": np.arange(rows, dtype=np.int32) % 5})
        writer.finish()
    dataset = tpufit.Dataset(folder / name)
    dataset.verify()
    return dataset


def prepare(folder, data):
    rng = np.random.default_rng(0)
    files = [path.read_bytes() for path in sorted(Path(data, "flowers").glob("*/*.jpg"))]
    photos = [EncodedImage(f, (*simplejpeg.decode_jpeg_header(f)[:2], 3)) for f in files]
    limits = {"x/ids": 30522, "x/mask": 2, "x/segments": 2}
    arrays = {
        "jpeg": {"x": photos},
        "pixels": {"x": np.stack([photo.decode((256, 256)) for photo in photos])},
        "clips": {"x": rng.integers(0, 256, (32, 16, SIDE, SIDE, 3), np.uint8)},
        "dense": {"x": rng.integers(0, 4096, (16, 128, 128, 128), np.uint16)},
        "binary": {"x": rng.integers(0, 2, (16, 128, 128, 128), np.uint8).astype("float32")},
        "tokens": {n: rng.integers(0, top, (20_000, 384), np.int32) for n, top in limits.items()},
    }
    return {name: packed(folder, name, columns) for name, columns in arrays.items()}


def after_an_epoch(source, augment):
    batches = source.batches(16, seed=1, augment=augment)
    for _ in range(-(-len(source) // 16)):
        next(batches)
    batches.close()
    return Feed(source, 0, augment)


def sampler(datasets, seconds):
    """A loop in Python holds the lock, and hashing does not."""

    def work(held, free):
        content = bytes(100_000)
        while True:
            end = time.perf_counter() + held
            while time.perf_counter() < end:
                pass
            while time.perf_counter() < end + free:
                hashlib.md5(content)
            yield 1

    errors = []
    for held, free in ((50e-6, 400e-6), (1e-3, 7e-3), (3e-3, 5e-3)):
        sampled = cost_of(work(held, free), 2 * seconds).serial_seconds
        print(f"A hold of {held * 1e6:,.0f} µs is sampled as {sampled * 1e6:,.0f} µs", flush=True)
        errors.append(abs(sampled / held - 1))
    return max(errors) < MOST_SAMPLING_ERROR


def lock(datasets, seconds):
    jpeg, pixels, flips = datasets["jpeg"], datasets["pixels"], ("horizontal", "vertical", "depth")
    with mock.patch.dict(os.environ, {LIMIT_VARIABLE: "0"}):
        decoding = after_an_epoch(tpufit.Dataset(jpeg.path), CROP)
    targeted = {
        "JPEG, resized, from the second epoch": after_an_epoch(jpeg.resized(SIDE), None),
        "JPEG, cropped, from the second epoch": after_an_epoch(jpeg, CROP),
        "Stored 256² pixels, mirrored": Feed(pixels, 0, RandomFlip()),
        "Stored 256² pixels, cropped": Feed(pixels, 0, CROP),
    }
    feeds = targeted | {
        "JPEG, cropped, decoded each time": decoding,
        "Stored 256² pixels, `strong`": Feed(pixels, 0, augmentation_of("strong", pixels)),
        "16 frames of 224², mirrored": Feed(datasets["clips"], 0, RandomFlip()),
        "Dense 128³, mirrored": Feed(datasets["dense"], 0, RandomFlip(*flips)),
        "Binary 128³, as bytes": Feed(datasets["binary"]._in_bytes()[0], 0, None),
        "3 by 384 tokens": after_an_epoch(datasets["tokens"], None),
    }
    print("| Path | CPU time, µs | Under the lock, µs | Examples a second that this allows |")
    print("|---|---|---|---|")
    held = {}
    for name, feed in feeds.items():
        cost = feed.cost(seconds) or sys.exit("This system does not count switches of a thread.")
        held[name] = cost.serial_seconds
        figures = f"{cost.seconds * 1e6:,.1f} | {cost.serial_seconds * 1e6:,.2f}"
        print(f"| {name} | {figures} | {1 / cost.serial_seconds:,.0f} |", flush=True)
    return all(held[name] < TARGET_SECONDS for name in targeted)


def rate(batches, seconds, finish=lambda batch: None):
    """Examples a second, once what was loaded ahead is used up."""
    for _ in range(6):
        finish(next(batches))
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        finish(batch := next(batches))
        count += batch.rows
    return count / elapsed


def race(title, ways):
    """The second of two ways against the first, taking turns."""
    rounds = [[way() for way in ways.values()] for _ in range(ROUNDS)]
    medians = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    listed = ", ".join(f"{name} {r:,.0f}" for name, r in zip(ways, medians, strict=True))
    ratio = statistics.median(second / first for first, second in rounds)
    print(f"{title}, examples/s: {listed}; {ratio:.2f} times", flush=True)


def speckle(example, rng):
    """Holds the lock throughout, as a loop over pixels, boxes or tokens does."""
    x = example["x"]
    for row, column in rng.integers(SIDE, size=(5000, 2)).tolist():
        x[row, column] = 255
    return {"x": x}


def processes(datasets, seconds):
    feed, cores = Feed(datasets["pixels"], 0, Compose(CROP, speckle)), usable_cores()
    ways = {
        label: lambda n=count: rate(feed.batches(BatchLayout.whole(32), processes=n), seconds)
        for label, count in {"threads": None, f"{cores} processes": cores}.items()
    }
    race("An augmentation in Python", ways)
    return True


def transfer(datasets, seconds):
    import jax

    from tpufit.program.placement import Placement
    from tpufit.training.prefetch import Prefetcher

    binary, placement = datasets["binary"], Placement(jax.devices())
    layout = placement.batch_layout(8)

    def on_devices(stream):
        with Prefetcher(stream, placement) as batches:
            return rate(batches, seconds, lambda batch: jax.block_until_ready(batch.arrays))

    streams = {
        "float32": lambda: binary.shuffled(layout, 0),
        "bytes": lambda: Feed(binary, 0, None).batches(layout, in_bytes=True),
    }
    for title, timed in {
        "Binary 128³, loaded": lambda stream: rate(stream, seconds),
        "Binary 128³, as float32 on the devices": on_devices,
    }.items():
        race(title, {name: lambda s=s, t=timed: t(s()) for name, s in streams.items()})
    return True


def main():
    parts = {part.__name__: part for part in (sampler, lock, processes, transfer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=Path, required=True, help="holds flowers/")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        datasets = prepare(Path(scratch), options.data)
        met = [parts[name](datasets, options.seconds) for name in options.parts]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
