"""The time from SIGTERM until the devices have stopped and the save begins, with steps in groups.

    python benchmarks/signal_delay.py [DEVICES]

Exits with 1 if any of 20 signals, sent at random moments, waits for over a quarter of a second.
"""

import offline  # noqa: F401

# isort: split
import contextlib
import io
import os
import signal
import sys
import tempfile
import threading
import time
from unittest import mock

import numpy as np

import tpufit

tpufit.setup(simulate=int((sys.argv[1:] or [8])[0]))
import keras  # noqa: E402

from tpufit.training.checkpoints import Checkpoints  # noqa: E402

SIGNALS, LIMIT_SECONDS = 20, 0.25
RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(20_480, 64)).astype("float32"), RNG.integers(10, size=20_480)


def build():
    hidden = [keras.layers.Dense(width, "relu") for width in (128, 64)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def delay():
    sent, saves, prepare = [], [], Checkpoints.prepare

    def send():
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGTERM)

    def timed(*arguments):
        saves.append(time.perf_counter())
        return prepare(*arguments)

    class Signal(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:  # The step is compiled by now, and the groups have grown.
                threading.Timer(RNG.uniform(0.1, 0.6), send).start()

    sizes = {"batch_size": 128, "steps_per_epoch": 1000, "epochs": 1000}
    job = tpufit.Job(model=build, data=DATA, callbacks=[Signal()], **sizes)
    with (
        tempfile.TemporaryDirectory() as run_dir,
        mock.patch.object(Checkpoints, "prepare", timed),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        tpufit.fit(job, run_dir, checkpoint_every=10**9)
    return saves[0] - sent[0]


if __name__ == "__main__":
    delays = [delay() for _ in range(SIGNALS)]
    print(f"Median {np.median(delays):.3f} s, longest {max(delays):.3f} s")
    sys.exit(max(delays) > LIMIT_SECONDS)
