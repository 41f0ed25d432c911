"""Worker processes and narrow columns change no batch, and the time under a lock is measured."""

import hashlib
import itertools
import os
import resource
import threading
import types

import numpy as np
import pytest
from support.datasets import write, write_photos

import tpufit
from tpufit.augment import Compose, RandomColor, RandomFlip, RandomResizedCrop, RandomRotation
from tpufit.data import lock_time
from tpufit.data.arrays import ArraySource
from tpufit.data.feeding import Feed
from tpufit.data.lock_time import cost_of
from tpufit.data.opening import open_source
from tpufit.data.processes import Workers
from tpufit.data.source import TURNS, BatchLayout
from tpufit.data.torch_needs import TorchNeeds
from tpufit.store.writer import DatasetWriter

# One host of two, with padding.
LAYOUT = BatchLayout(7, np.arange(4, 8))


def take(batches, count=6):
    taken = list(itertools.islice(batches, count))
    batches.close()
    return taken


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.rows == theirs.rows and ours.arrays.keys() == theirs.arrays.keys()
        for name, array in ours.arrays.items():
            np.testing.assert_array_equal(array, theirs.arrays[name], strict=True)


def test_an_augmentation_in_processes_gives_the_same_batches(tmp_path):
    def noise(example, rng):
        example["x"][0] = rng.integers(255)
        return {"x": example["x"][::-1] + rng.normal(size=3).astype("float32")}

    augment = Compose(Compose(RandomResizedCrop(16), RandomFlip()), noise, RandomColor())
    feed = Feed(write_photos(tmp_path / "out").subset(range(9)), 5, augment)
    assert_same(take(feed.batches(LAYOUT, 3, processes=2)), take(feed.batches(LAYOUT, 3)))


def test_a_random_dataset_in_a_process_gives_the_same_batches():
    class Noisy:
        def __len__(self):
            return 11

        def __getitem__(self, index):
            return np.random.rand(3).astype("float32") + index, index

    feed = Feed(open_source(Noisy(), needs=TorchNeeds()), 1, None)
    got = take(feed.batches(LAYOUT, 2, processes=1))
    assert_same(got, take(feed.batches(LAYOUT, 2)))
    assert len({batch.arrays["x"].tobytes() for batch in got}) == 6


def test_a_worker_passes_on_arrays_and_errors_and_its_death():
    class UnusualError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def work(what, array=None):
        if what == "odd":
            raise UnusualError("of", "two")
        return os._exit(3) if what == "die" else (1 / what, array, array + 1)

    workers, results = Workers(1, work), []
    for size in (0, 10, 300_000, 10):
        array = np.arange(size)
        workers.call(lambda result: results.append(np.stack(result[1:])), 1, array)
        assert np.array_equal(results[-1], [array, array + 1])
    with pytest.raises(ZeroDivisionError, match="in work"):
        workers.call(print, 0)
    with pytest.raises(RuntimeError, match="UnusualError: of two"):
        workers.call(print, "odd")
    for _ in range(2):
        with pytest.raises(tpufit.TpufitError, match="ended with the status 3"):
            workers.call(print, "die")
    workers.close()


def test_what_cannot_run_in_processes_is_refused(tmp_path):
    lock, arrays = threading.Lock(), ArraySource(np.zeros((4, 2)))
    fused = Compose(RandomResizedCrop(8), RandomFlip())
    for feed, reason in (
        (Feed(arrays, 0, lambda example, rng: lock and {}), "cannot be copied"),
        (Feed(arrays, 0, None), "no Python source or augmentation"),
        (Feed(write_photos(tmp_path / "out"), 0, fused), "no Python source or augmentation"),
        (Feed(open_source(lambda: zip(np.ones((3, 2)), range(3), strict=True)), 0, None), "index"),
    ):
        with pytest.raises(tpufit.TpufitError, match=reason):
            feed.batches(LAYOUT, processes=1)
    with pytest.raises(tpufit.TpufitError, match="loader_processes is 0"):
        tpufit.Job(model=print, data=arrays, loader_processes=0)


@pytest.mark.parametrize(("dtype", "pair"), [("float32", (0, 1)), ("int16", (-1000, 400))])
def test_binary_volumes_come_as_bytes_with_their_values(tmp_path, dtype, pair):
    x = np.array(pair, dtype)[np.random.default_rng(0).integers(2, size=(6, 33, 33, 33))]
    x[0], x[5] = pair
    with DatasetWriter(tmp_path / "out", shard_bytes=1) as writer:
        for index, volume in enumerate(x):
            writer.add({"x": volume, "y": np.int32(index)})
        writer.finish()
    source = tpufit.Dataset(tmp_path / "out").subset([5, 0, 1, 3])
    for augment in (None, RandomFlip("depth", "horizontal")):
        got = take(Feed(source, 2, augment).batches(LAYOUT, in_bytes=True))
        assert all(batch.arrays["x"].dtype == np.uint8 for batch in got)
        for batch in got:
            batch.arrays["x"] = batch.pairs["x"][batch.arrays["x"]]
        assert_same(got, take(source.shuffled(LAYOUT, 2, augment=augment)))
    assert not next(Feed(source, 2, RandomRotation(9)).batches(LAYOUT, in_bytes=True)).pairs
    x[3, 0, 0, 0] = 7
    three = write(tmp_path / "three", {"x": x})
    assert not next(Feed(three, 2, None).batches(LAYOUT, in_bytes=True)).pairs


@pytest.mark.skipif(not hasattr(resource, "RUSAGE_THREAD"), reason="only Linux can measure it")
def test_work_under_a_lock_is_told_from_work_outside():
    content = bytes(1 << 20)

    def under_turns():
        with TURNS:
            hashlib.md5(content)

    def share(work):
        return cost_of((1 for _ in iter(work, "never")), 0.3).serial_share

    assert share(lambda: hashlib.md5(content)) < 0.3
    assert share(lambda: sum(range(10_000))) > 0.7
    assert share(under_turns) > 0.7


@pytest.mark.parametrize(("held", "period"), [(0.02, 0.137), (1, 8.03), (3, 7.9), (21, 50.3)])
def test_holds_of_any_length_get_their_true_share(monkeypatch, held, period):
    """In made-up time, where the lock is held at the start of each period and waking takes 0.1."""
    now = switches = 0

    def sleep(seconds):
        nonlocal now, switches
        now += seconds + 0.1
        wait = max(0, held - now % period)
        now, switches = now + wait + 0.1 * (wait > 0), switches + 1 + (wait > 0)
        if now > 5000:
            probe.stop()

    clock = types.SimpleNamespace(sleep=sleep, perf_counter=lambda: now)
    monkeypatch.setattr(lock_time, "sys", types.SimpleNamespace(platform="starts no thread"))
    monkeypatch.setattr(lock_time, "time", clock)
    monkeypatch.setattr(lock_time, "_switches", lambda: switches)
    probe = lock_time.LockProbe(interval=1, clock=lambda: now)
    probe._sample()
    assert probe.share == pytest.approx(held / period, rel=0.05)
