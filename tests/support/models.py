"""Small data and models that compile in about a second."""

import keras
import numpy as np


def table(rows=50, seed=0, features=6, classes=3):
    x = np.random.default_rng(seed).normal(size=(rows, features)).astype("float32")
    return x, x[:, :classes].argmax(-1).astype("int32")


def classifier(*middle, width=8, optimizer="sgd", **compile_options):
    model = keras.Sequential(
        [
            keras.Input((6,)),
            keras.layers.Dense(width, activation="relu"),
            *middle,
            keras.layers.Dense(3, activation="softmax"),
        ]
    )
    options = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    model.compile(optimizer=optimizer, **options | compile_options)
    return model


def noisy_classifier():
    """Has every kind of state: moving statistics, a dropout seed and optimizer slots."""
    return classifier(
        keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), optimizer="adam"
    )


def assert_same_weights(model, other):
    for ours, theirs in zip(model.variables, other.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), err_msg=ours.path)


def assert_close_weights(model, other, tolerance=1e-5):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
