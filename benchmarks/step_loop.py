"""What a loop does to a step: its seconds of compile, and those of each step.

    python benchmarks/step_loop.py [DEVICES] [MODEL ...]    # counts the seconds of the cores
    JAX_PLATFORMS=cuda python benchmarks/step_loop.py       # counts those of the clock

Every model is put in the loop here, and the last column says whether `fit` would put it there.
"""

import offline  # noqa: F401

# isort: split
import os
import sys
import time
from unittest import mock

import jax
import numpy as np

import tpufit

is_on_cpu = os.environ["JAX_PLATFORMS"] == "cpu"
clock = time.process_time if is_on_cpu else time.perf_counter
tpufit.setup(simulate=int((sys.argv[1:] or [1])[0]) if is_on_cpu else None)
jax.config.update("jax_enable_compilation_cache", False)
import keras  # noqa: E402
from keras import layers  # noqa: E402

from tpufit.program.plan import Plan  # noqa: E402
from tpufit.program.program import Program  # noqa: E402
from tpufit.program.step_groups import StepGroups  # noqa: E402
from tpufit.program.workload import Workload  # noqa: E402

ROWS, STEPS, ROUNDS = 64, 8 if is_on_cpu else 32, 5


def attention(x):
    x = layers.Embedding(2000, 64)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 32)(x, x))
    return layers.GlobalAveragePooling1D()(x)


def stack(*parts):
    return lambda x: keras.Sequential([make() for make in parts])(x)


MODELS = {
    "dense": ((64,), "float32", stack(lambda: layers.Dense(128, "relu"))),
    "wide": ((784,), "float32", stack(*[lambda: layers.Dense(512, "relu")] * 2)),
    "normed": (
        (64,),
        "float32",
        stack(
            *[lambda: layers.Dense(256), layers.BatchNormalization, lambda: layers.Dropout(0.1)] * 2
        ),
    ),
    "lstm": ((32, 16), "float32", stack(lambda: layers.LSTM(64))),
    "attention": ((32,), "int32", attention),
    "conv": (
        (16, 16, 3),
        "float32",
        stack(*[lambda: layers.Conv2D(16, 3)] * 2, layers.MaxPooling2D, layers.Flatten),
    ),
}


def program_of(shape, dtype, body):
    def build():
        x = keras.Input(shape, dtype=dtype)
        model = keras.Model(x, layers.Dense(10, "softmax")(body(x)))
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2000 if dtype == "int32" else 1, (ROWS, *shape)).astype(dtype)
    batch = {"x": x, "y": rng.integers(10, size=ROWS, dtype="int32")}
    workload = Workload.of(tpufit.Job(model=build, data=(x, batch["y"]), batch_size=ROWS))
    model = workload.build(build, "float32", pretrained=True)
    return Program(model, workload, jax.devices(), Plan()), batch


def timed(work, *arguments):
    started = clock()
    jax.block_until_ready(result := work(*arguments))
    return clock() - started, result


def compare(name):
    program, batch = program_of(*MODELS[name])
    loop = program.groups
    loop.call()
    obstacle = loop.obstacle
    loop.forget()
    with mock.patch.object(StepGroups, "_obstacle_in", return_value=None):
        calls = program.train_call(), loop.call()
    compiles = [timed(c.step.executable, c.carried, c.batch, ROWS)[0] for c in calls]

    def one_by_one(carried):
        for _ in range(STEPS):
            carried, _ = program.train(carried, program.placement.put_batch(batch), ROWS)
        return carried

    def in_a_loop(carried):
        for done in range(0, STEPS, loop.capacity):
            batches = [batch] * min(loop.capacity, STEPS - done)
            carried, _ = loop(carried, loop.arguments(batches, []), ROWS)
        return carried

    carried = program.read_state(), program.health_at(0)
    seconds = {one_by_one: [], in_a_loop: []}
    for _ in range(ROUNDS):
        for work, times in seconds.items():
            spent, carried = timed(work, carried)
            times.append(spent)
    single, looped = (1e3 * np.median(times) / STEPS for times in seconds.values())
    print(
        f"{name:10} compile {compiles[0]:.2f} s, {compiles[1]:.2f} s in a loop; "
        f"step {single:.2f} ms, {looped:.2f} ms in a loop; {obstacle or 'looped'}"
    )


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        compare(name)
