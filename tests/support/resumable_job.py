"""A job with every kind of state in play, which can signal its own process at a chosen moment.

`tpufit train resumable_job.py:job` reads these variables:
    JOB_FOLDER    where the CSV log goes, and `seen-HOST.txt`: the examples that this host loads
    JOB_SIGNAL    "SIGKILL@7" signals after step 7, and "SIGKILL@save9" while step 9 is written
    JOB_SHARDING  the job's sharding
"""

import os
import signal
import threading
import time
from pathlib import Path

import jax
import keras
import numpy as np

import tpufit

ROWS, BATCH_SIZE, STEPS_PER_EPOCH, EPOCHS = 70, 12, 6, 4


def build():
    model = keras.Sequential(
        [
            keras.Input((6,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(3, activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class Signal(keras.callbacks.Callback):
    def __init__(self, plan, run_dir):
        super().__init__()
        name, _, self.moment = plan.partition("@")
        self.send = lambda: os.kill(os.getpid(), signal.Signals[name])
        if self.moment.startswith("save"):
            pattern = f"checkpoints/{self.moment.removeprefix('save')}.*tmp*/*"
            threading.Thread(target=self.watch, args=(run_dir, pattern), daemon=True).start()

    def watch(self, run_dir, pattern):
        while not any(run_dir.glob(pattern)):
            time.sleep(0.0005)
        self.send()

    def on_train_batch_end(self, batch, logs=None):
        if self.moment == str(int(self.model.optimizer.iterations.numpy())):
            self.send()


def job(folder=None, plan=None, **changes):
    folder = Path(folder or os.environ["JOB_FOLDER"])
    folder.mkdir(exist_ok=True)
    x = np.random.default_rng(0).normal(size=(ROWS + 13, 6)).astype("float32")
    y = x[:, :3].argmax(-1)
    index_of = {row.tobytes(): index for index, row in enumerate(x)}
    seen = folder / f"seen-{jax.process_index()}.txt"

    def add_noise(example, rng):
        # The generator's key is the seed and the example's position in the stream.
        position = rng.bit_generator.state["state"]["key"][1]
        with seen.open("a") as file:
            file.write(f"{position} {index_of[example['x'].tobytes()]}\n")
        return {"x": example["x"] + rng.normal(0, 0.1, 6).astype("float32")}

    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        # Nothing improves by 5, so both of these act on what they remember of the first epoch.
        keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=5),
        keras.callbacks.EarlyStopping(patience=9, min_delta=5, restore_best_weights=True),
        keras.callbacks.CSVLogger(folder / "log.csv"),
    ]
    if plan := plan or os.environ.get("JOB_SIGNAL"):
        callbacks.append(Signal(plan, folder / "run"))
    settings = {
        "model": build,
        "data": (x[:ROWS], y[:ROWS]),
        "validation": (x[ROWS:], y[ROWS:]),
        "batch_size": BATCH_SIZE,
        "epochs": EPOCHS,
        "augment": add_noise,
        "callbacks": callbacks,
        "sharding": os.environ.get("JOB_SHARDING", "auto"),
    }
    return tpufit.Job(**settings | changes)
