"""Training, resuming, evaluating and predicting from Python sources."""

import itertools

import keras
import numpy as np
import pytest
from support.models import assert_close_weights, assert_same_weights, classifier, table

import tpufit

X, Y = table(64)


def four_batches():
    for start in range(0, 64, 16):
        yield X[start : start + 16], Y[start : start + 16]


def crashing(after):
    steps = itertools.count()

    def crash(batch, logs):
        if next(steps) == after:
            raise ConnectionError("preempted")

    return keras.callbacks.LambdaCallback(on_train_batch_begin=crash)


class Shuffling(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.order, self.rng, self.epochs = np.arange(50), np.random.default_rng(0), 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[16 * index : 16 * index + 16]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.epochs += 1
        self.rng.shuffle(self.order)


def train(folder, data, crash_after=None, **options):
    job = tpufit.Job(
        model=classifier, data=data, epochs=3, callbacks=[crashing(crash_after)], **options
    )
    return tpufit.fit(job, folder, checkpoint_every=6)


def interrupted(folder, make_data):
    with pytest.raises(ConnectionError):
        train(folder, make_data(), crash_after=7)
    return train(folder, make_data())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), four_batches, validation=four_batches)


def test_a_finite_generator_of_4_batches_trains_12_steps_in_3_epochs(run):
    assert (run.step, int(run.model.optimizer.iterations)) == (12, 12)
    assert len(run.history["loss"]) == len(run.history["val_loss"]) == 3
    keras.utils.set_random_seed(0)
    stock = classifier()
    stock.fit(X, Y, batch_size=16, epochs=3, shuffle=False, verbose=0)
    assert_close_weights(run.model, stock)


def test_a_generator_object_resumes_within_an_epoch(run, tmp_path, capsys):
    resumed = interrupted(tmp_path, four_batches)
    assert_same_weights(resumed.model, run.model)
    assert resumed.history["loss"] == run.history["loss"]
    assert "Resume is exact only if" in capsys.readouterr().err


def test_evaluate_and_predict_take_examples_and_batches(run):
    expected = run.evaluate((X[:50], Y[:50]))
    for data in (Shuffling(workers=2), lambda: zip(X[:50], Y[:50], strict=True)):
        assert run.evaluate(data) == pytest.approx(expected)
    for x in (four_batches, iter(X), iter(np.split(X, 8)), list(X)):
        np.testing.assert_allclose(run.predict(x), run.predict(X), atol=1e-6)


def test_a_pydataset_keeps_its_batches_and_its_hook_and_resumes(tmp_path):
    dataset = Shuffling()
    whole = train(tmp_path / "whole", dataset)
    assert (whole.step, dataset.epochs) == (12, 3)
    assert_same_weights(interrupted(tmp_path / "parts", Shuffling).model, whole.model)


def test_a_source_that_augments_at_random_resumes(tmp_path, capsys):
    def noisy():
        for x, y in four_batches():
            yield x + np.random.default_rng().normal(size=x.shape), y

    assert interrupted(tmp_path, lambda: noisy).step == 12
    assert "Resume cannot be exact" in capsys.readouterr().err


def test_a_cached_generator_keeps_its_batch_size(tmp_path):
    assert train(tmp_path / "run", four_batches, cache=tmp_path / "cache").step == 12
    assert len(tpufit.Dataset(tmp_path / "cache" / "data")) == 64


def test_12_sequence_lengths_compile_3_times_and_padding_changes_no_prediction(tmp_path, capsys):
    def sentences():
        for length in range(5, 125, 10):
            tokens = np.random.default_rng(length).integers(1, 20, (8, length))
            yield tokens, tokens % 2

    def tagger(context):
        assert context.input_spec.shape == (None,)
        model = keras.Sequential(
            [keras.layers.Embedding(20, 4, mask_zero=True), keras.layers.Dense(2, "softmax")]
        )
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    run = tpufit.fit(tpufit.Job(model=tagger, data=sentences, epochs=2), tmp_path)
    said = capsys.readouterr().err
    assert (run.step, said.count("Compiling the train step ...")) == (24, 3)
    assert "padded with zeros to 32, 64, 128" in said
    outputs = run.predict(sentences)
    assert outputs.shape == (96, 128, 2)
    np.testing.assert_allclose(outputs[:8, :5], run.model(next(sentences())[0]), atol=1e-6)
