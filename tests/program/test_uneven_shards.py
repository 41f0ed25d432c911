"""fsdp splits a variable of which no axis divides evenly, and nobody sees the padding."""

import functools
import shutil

import jax
import keras
import numpy as np
import pytest
from support.models import assert_close_weights, classifier, table
from support.programs import assert_close, program_of

import tpufit
from tpufit.models.keras import deferred
from tpufit.models.torch.lowerings.vocabulary import token_losses
from tpufit.planning.search import Shapes
from tpufit.program.placement import Placement
from tpufit.program.plan import Plan

ODD = (131, 133)
DATA = table(16)


class SquaredMean(keras.Regularizer):
    def __call__(self, weights):
        return keras.ops.mean(weights + 1) ** 2

    def get_config(self):
        return {}


def odd():
    # LAMB and the clipping take norms, and the penalty a mean, all of which padding would change.
    dense = keras.layers.Dense(ODD[1], kernel_regularizer=SquaredMean())
    optimizer = keras.optimizers.Lamb(0.01, epsilon=1e-3, global_clipnorm=0.5)
    return classifier(dense, width=ODD[0], optimizer=optimizer)


class Editing(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        kernel = self.model.layers[1].kernel
        assert np.asarray(kernel).shape == ODD
        if batch:
            kernel.assign(0.9 * kernel.value)

    def on_epoch_end(self, epoch, logs=None):
        assert self.model.get_weights()[2].shape == ODD


def fit(folder, sharding, epochs):
    options = {"batch_size": 8, "ema": 0.9, "callbacks": [Editing()], "validation": DATA}
    job = tpufit.Job(model=odd, data=DATA, epochs=epochs, sharding=sharding, **options)
    return tpufit.fit(job, folder)


def test_each_device_holds_its_share():
    program = program_of(odd, DATA, Plan("fsdp"))
    state = program.read_state()
    large = [array for array in jax.tree.leaves(state) if array.size > 10_000]
    assert [array.addressable_shards[0].data.shape for array in large] == [(131, 17)] * 3
    held = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(state))
    footprint = Shapes(program.variables, program.workload).footprint(Plan("fsdp"), 8)
    assert footprint.weights + footprint.optimizer == held
    program.model.native.get_weights()
    assert program.read_state(state).trainable[2] is state.trainable[2]


def test_whole_weights_are_read_where_jax_platforms_leaves_the_cpu_out(tmp_path, monkeypatch):
    def only_the_accelerator(*arguments, backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['tpu']")
        return jax.devices()

    monkeypatch.setattr(jax, "local_devices", only_the_accelerator)
    assert fit(tmp_path, "fsdp", 1).model.get_weights()[2].shape == ODD


def test_a_large_one_starts_in_its_shards_with_the_same_numbers():
    def wide():
        return classifier(keras.layers.Dense(515), width=513)

    whole, split = (program_of(wide, DATA, Plan(sharding)) for sharding in ("data", "fsdp"))
    assert deferred.is_large(split.variables.trainable[2])
    padded = np.asarray(split.read_state().trainable[2])
    expected = np.pad(whole.read_state().trainable[2], [(0, 0), (0, 5)])
    np.testing.assert_allclose(padded, expected, rtol=0, atol=2e-8)


def test_a_run_moves_between_plans_and_exports(tmp_path):
    fit(tmp_path / "plain", "data", 1)
    shutil.copytree(tmp_path / "plain", tmp_path / "moved")
    plain = fit(tmp_path / "plain", "data", 3)
    split = fit(tmp_path / "moved", "fsdp", 2)
    predicted = split.predict(DATA[0])
    np.testing.assert_allclose(split.model.predict(DATA[0], verbose=0), predicted, atol=1e-5)
    tpufit.export(tmp_path / "moved", tmp_path / "bundle")
    served = tpufit.Predictor(tmp_path / "bundle").predict(DATA[0])
    np.testing.assert_allclose(served, predicted, atol=1e-5)
    moved = fit(tmp_path / "moved", "data", 3)
    for name, values in plain.history.items():
        assert moved.history[name] == pytest.approx(values, abs=1e-5)
    assert_close_weights(moved.model, plain.model)


def test_a_pytorch_model_trains_as_in_a_plain_loop():
    torch = pytest.importorskip("torch")
    from support.torch_jobs import assert_trains_alike

    def build():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Embedding(*ODD), torch.nn.Linear(*ODD[::-1]))
        net[0].requires_grad_(False)
        optimizer = torch.optim.SGD(net[1].parameters(), 0.1, momentum=0.9)
        return {"net": net, "loss": torch.nn.CrossEntropyLoss(), "optimizer": optimizer}

    tokens = np.arange(ODD[0] - 8, ODD[0])
    assert_trains_alike(build, [(tokens, tokens)] * 2, plan=Plan("fsdp"), devices=8)


def test_a_large_vocabulary_is_scored_in_its_shards():
    rng, placement = np.random.default_rng(0), Placement(jax.devices())
    given = [rng.normal(size=shape).astype("float32") for shape in ((8, 5, 8), (331, 8), 331)]
    targets = np.where(rng.random((8, 5)) < 0.3, -100, rng.integers(300, 331, (8, 5)))

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1, 2))
    def step(*arrays):
        return token_losses(*arrays, 0.7, 2.0, low=lambda array: array).sum()

    vectors, placed_targets = placement.put_batch([given[0], targets.astype("int32")])
    placed = vectors, *jax.device_put(given[1:], placement.replicated), placed_targets
    compiled = step.lower(*placed).compile()
    assert "f32[8,5,42]" in compiled.as_text()  # Every row's logits, for an eighth of the words.
    assert_close(compiled(*placed), step(*given, targets))
