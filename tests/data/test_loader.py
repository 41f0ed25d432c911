import gc
import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpufit import TpufitError
from tpufit.columns import Column
from tpufit.data import loader
from tpufit.data.arrays import ArraySource
from tpufit.data.loader import BufferPool
from tpufit.data.order import shuffled_indices
from tpufit.data.source import BatchLayout
from tpufit.hardware import detection


def numbered(count, width=1):
    return ArraySource(np.arange(count)[:, None].repeat(width, axis=1), np.arange(count))


def noisy(example, rng):
    return {"x": example["x"] + rng.random()}


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.mark.parametrize("width", [1, 20_000])
def test_batches_that_are_kept_are_never_overwritten(width):
    kept = take(numbered(50, width).batches(8, seed=1), 150)
    for batch, indices in zip(kept, shuffled_indices(50, 8, 1), strict=False):
        assert (batch["x"] == indices[:, None]).all()


def test_memory_is_reused_only_when_no_view_is_left():
    pool = BufferPool()
    array = pool.empty((1 << 18,), "uint8")
    address, view = array.ctypes.data, array[5:9]
    assert address % 64 == 0
    del array
    other = pool.empty((1 << 18,), "uint8")
    assert other.ctypes.data != address
    del view
    assert pool.empty((1 << 18,), "uint8").ctypes.data == address


def test_the_stream_is_the_same_for_any_threads_and_from_any_step(monkeypatch):
    def stream(cores, start):
        monkeypatch.setattr(loader, "usable_cores", lambda: cores)
        batches = numbered(37).batches(16, seed=5, start_step=start, augment=noisy)
        return [batch["x"].tolist() for batch in take(batches, 40 - start)]

    assert stream(1, 0) == stream(224, 0)
    assert stream(1, 0)[13:] == stream(3, 13)


@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 4))
def test_hosts_together_load_the_global_batch(count, size, hosts):
    source, padded = numbered(count), -(-size // hosts) * hosts
    layouts = [BatchLayout(size, slots) for slots in np.split(np.arange(padded), hosts)]
    whole = take(source.batches(size, seed=2, augment=noisy), 3)
    parts = [take(source.shuffled(layout, 2, augment=noisy), 3) for layout in layouts]
    for step in range(3):
        joined = np.concatenate([part[step].arrays["x"] for part in parts])
        assert np.array_equal(joined, whole[step]["x"][np.arange(padded) % size])
    seen = [
        np.concatenate([batch.arrays["y"] for batch in batches])[: batches[0].rows]
        for batches in zip(*(source.in_order(layout) for layout in layouts), strict=True)
    ]
    assert np.concatenate(seen).tolist() == list(range(count))


def test_a_large_host_works_on_more_rows_than_three_batches_have(monkeypatch):
    monkeypatch.setattr(loader, "usable_cores", lambda: 224)
    enough, lock, busy = threading.Event(), threading.Lock(), set()

    def fill(indices, positions, out):
        with lock:
            busy.add(threading.get_ident())
            if len(busy) >= 48:
                enough.set()
        if indices[0] < 4:
            time.sleep(0.01)
        else:
            enough.wait(30)

    steps = np.arange(400).reshape(-1, 4)
    requests = [loader.BatchRequest(step, step, 4) for step in steps]
    assert len(list(loader.load(fill, {"x": Column((), "int32")}, requests))) == 100
    assert enough.is_set()


@pytest.mark.parametrize(
    ("seconds", "row_bytes", "rows"),
    [(1e-6, 1000, 8000), (1e-4, 150_000, 128), (1e-3, 150_000, 64), (1e-3, 8 << 20, 8), (1, 9, 1)],
)
def test_a_task_has_enough_rows_unless_they_are_slow_or_large(seconds, row_bytes, rows):
    assert loader.rows_a_task(seconds, row_bytes) == pytest.approx(rows, rel=0.02)


def test_an_error_in_a_thread_reaches_the_caller():
    def fails_late(example, rng):
        return {"x": 1 // (int(example["y"]) - 7)}

    with pytest.raises(ZeroDivisionError):
        take(numbered(30).batches(4, seed=0, augment=fails_late), 30)


def test_a_dropped_stream_leaves_no_threads():
    before = set(threading.enumerate())
    batches = numbered(30).batches(4, seed=0)
    take(batches, 5)
    started = set(threading.enumerate()) - before
    del batches
    gc.collect()
    for thread in started:
        thread.join(30)
    assert started and not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize(("quota", "most"), [("50000 100000", 1), ("max 100000", None)])
def test_a_container_quota_limits_the_cores(monkeypatch, tmp_path, quota, most):
    monkeypatch.setattr(detection.os, "sched_getaffinity", lambda _: range(224), raising=False)
    monkeypatch.setattr(detection, "_CPU_QUOTA_FILE", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(quota)
    assert detection.usable_cores() == (most or 224)


@pytest.mark.parametrize(
    "call",
    [
        lambda s: s.batches(0, seed=0),
        lambda s: s.batches(2, seed=-1),
        lambda s: s.batches(2, seed=2**64),
        lambda s: s.batches(2, seed=0, start_step=1.5),
        lambda s: s.batches(2, seed=0, augment="flip"),
        lambda s: s.subset([]),
        lambda s: s.subset([5]),
        lambda s: s.read([-1]),
        lambda s: s.read([0], ["z"]),
        lambda s: s.resized(8),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call):
    with pytest.raises(TpufitError) as caught:
        call(numbered(5))
    assert caught.value.code == "bad-argument"
