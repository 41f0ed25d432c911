"""A small job for the fake fleet. It reads DATA, SEED and PAUSE, the seconds of a step."""

import os
import time

import keras

import tpufit


def build():
    model = keras.Sequential(
        [
            keras.Input((6,)),
            keras.layers.Dense(8, activation="relu"),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy")
    return model


class Pause(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        time.sleep(float(os.environ.get("PAUSE", 0)))


def job(data=None, seed=None):
    return tpufit.Job(
        model=build,
        data=data or os.environ["DATA"],
        seed=int(os.environ["SEED"]) if seed is None else seed,
        batch_size=8,
        epochs=3,
        callbacks=[Pause()],
    )
