"""Steps a second on simulated devices or a GPU: tpufit, stock `model.fit` and bare JAX.

    python benchmarks/fit_speed.py [dense] [conv] [--devices 8] [--clock wall|cpu] [--rounds 25]
    JAX_PLATFORMS=cuda python benchmarks/fit_speed.py

The contenders take turns, an epoch each, and the median of the rounds' ratios is reported. On a
busy machine, `--clock cpu` counts the seconds of this process's cores instead.
"""

import offline  # noqa: F401

# isort: split
import argparse
import collections
import os
import statistics
import tempfile
import threading
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tpufit

parser = argparse.ArgumentParser()
parser.add_argument("workloads", nargs="*")
parser.add_argument("--devices", type=int, default=8)
parser.add_argument("--clock", choices=("wall", "cpu"), default="wall")
parser.add_argument("--rounds", type=int, default=25)
options = parser.parse_args()
clock = time.process_time if options.clock == "cpu" else time.perf_counter

is_on_cpu = os.environ["JAX_PLATFORMS"] == "cpu"
machine = tpufit.setup(simulate=options.devices if is_on_cpu else None)
import keras  # noqa: E402
from keras import layers  # noqa: E402

BATCH_SIZE, ROUNDS, QUEUED_STEPS, SCANNED_STEPS = 128, options.rounds, 16, 32


def compiled(*stack):
    model = keras.Sequential([*stack, layers.Dense(10, activation="softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def dense():
    return compiled(keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(64, "relu"))


def conv():
    return compiled(
        keras.Input((32, 32, 3)),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.GlobalAveragePooling2D(),
    )


def seconds_of(work):
    started = clock()
    work()
    return clock() - started


class BoundTheQueue(keras.callbacks.Callback):
    """Without this, stock `fit` can deadlock XLA's CPU runtime by queueing 32 steps."""

    def __init__(self):
        super().__init__()
        self.dispatched = threading.Semaphore(QUEUED_STEPS)

    # Keras then calls the end hook on a worker thread, as soon as the step's logs are ready.
    async_safe = True

    def on_train_batch_begin(self, batch, logs=None):
        self.dispatched.acquire()

    def on_train_batch_end(self, batch, logs=None):
        self.dispatched.release()


def stock_epoch(build, x, y):
    """One epoch of `model.fit`, with no progress bar, and DataParallel on several devices."""
    if machine.device_count == 1:
        alone = build()
        return lambda: alone.fit(x, y, batch_size=BATCH_SIZE, verbose=0)
    distribution = keras.distribution.DataParallel()
    with distribution.scope():
        model = build()

    def epoch():
        with distribution.scope():
            model.fit(x, y, batch_size=BATCH_SIZE, verbose=0, callbacks=[BoundTheQueue()])

    return epoch


def bare_epoch(build, x, y, steps_a_call=1):
    """As many donated steps on one batch that is already on the devices."""
    model = build()
    model.train_on_batch(x[:BATCH_SIZE], y[:BATCH_SIZE])
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    replicated, by_row = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("rows",)))
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = jax.device_put(tuple([v.numpy() for v in group] for group in groups), replicated)
    batch = jax.device_put((x[:BATCH_SIZE], y[:BATCH_SIZE]), by_row)

    def scanned(state, batch):
        def one(state, _):
            return model.train_step(state, batch)[::-1]

        return jax.lax.scan(one, state, length=steps_a_call)[::-1]

    call = model.train_step if steps_a_call == 1 else scanned
    step = jax.jit(call, donate_argnums=0, out_shardings=replicated)

    def epoch():
        nonlocal state
        queued = collections.deque()
        for _ in range(len(x) // BATCH_SIZE // steps_a_call):
            logs, state = step(state, batch)
            queued.append(logs)
            if len(queued) > QUEUED_STEPS:
                queued.popleft()["loss"].block_until_ready()
        jax.block_until_ready(state)

    return epoch


def compare(build, shape, steps):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(steps * BATCH_SIZE, *shape)).astype("float32")
    y = rng.integers(10, size=len(x), dtype="int32")
    peers = {"stock fit": stock_epoch(build, x, y), "bare step": bare_epoch(build, x, y)}
    if steps % SCANNED_STEPS == 0:
        peers["bare scan"] = bare_epoch(build, x, y, SCANNED_STEPS)
    seconds = {name: [] for name in ("tpufit", *peers)}

    class TakeTurns(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.started = clock()

        def on_epoch_end(self, epoch, logs=None):
            seconds["tpufit"].append(clock() - self.started)
            for name, peer in peers.items():
                seconds[name].append(seconds_of(peer))

    job = tpufit.Job(
        model=build, data=(x, y), batch_size=BATCH_SIZE, epochs=ROUNDS + 1, callbacks=[TakeTurns()]
    )
    with tempfile.TemporaryDirectory() as run_dir:
        # The peers save nothing. benchmarks/checkpoint_cost.py measures what checkpoints cost.
        tpufit.fit(job, run_dir, checkpoint_every=10**9)
    for name, times in seconds.items():
        # The first round compiles.
        ratios = [peer / ours for peer, ours in zip(times, seconds["tpufit"], strict=True)][1:]
        print(
            f"{build.__name__:6} {name:10} {steps / statistics.median(times[1:]):8.1f} steps/s; "
            f"tpufit is {statistics.median(ratios):.2f} times that "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    steps = (160, 15) if is_on_cpu else (1600, 416)
    workloads = {"dense": (dense, (64,), steps[0]), "conv": (conv, (32, 32, 3), steps[1])}
    for name in options.workloads or workloads:
        compare(*workloads[name])
