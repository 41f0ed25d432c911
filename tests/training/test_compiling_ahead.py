"""The step compiles while the state is made, and is still the step that training would trace."""

import threading

import keras
import numpy as np
import pytest

import tpufit
from tpufit.planning import planner
from tpufit.program import compiled_step

DATA = np.ones((8, 1), "float32"), np.zeros((8, 1), "float32")


def job_of(layer, **options):
    """Nothing is learnt, so the loss is the square of what `layer()` makes of a one."""

    def build():
        dense = keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
        model = keras.Sequential([keras.Input((1,)), layer(), dense])
        model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=2)
        return model

    return tpufit.Job(model=build, data=DATA, batch_size=8, **options)


def test_the_step_is_traced_once_and_compiled_on_another_thread(tmp_path, monkeypatch):
    threads, compiled = [], compiled_step._compiled

    def noting(lowered):
        threads.append(threading.current_thread())
        return compiled(lowered)

    monkeypatch.setattr(compiled_step, "_compiled", noting)
    monkeypatch.setattr("tpufit.training.fit.write_probe", lambda *_: None)
    assert tpufit.fit(job_of(keras.layers.Identity), tmp_path).history["loss"] == [1]
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_what_a_callback_sets_before_the_first_step_is_traced(tmp_path):
    factor = [1.0]
    triple = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: factor.append(3.0))
    job = job_of(lambda: keras.layers.Lambda(lambda x: x * factor[-1]), callbacks=[triple])
    assert tpufit.fit(job, tmp_path).history["loss"] == [9]


def test_a_step_that_was_compiled_before_restoring_uses_the_restored_statistics(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(planner, "memory_limit", lambda devices: 1 << 30)  # As on a TPU.
    means = iter([-2.0, 1.0])

    def adapted():
        layer = keras.layers.Normalization()
        layer.build((None, 1))
        layer.adapt_mean.assign([next(means)])
        layer.finalize_state()
        return layer

    for epochs in (1, 2):
        run = tpufit.fit(job_of(adapted, epochs=epochs), tmp_path)
    assert run.history["loss"] == pytest.approx([9, 9])
