"""Small variables share their compiles, and have exactly the numbers of their initializers."""

import jax
import numpy as np
import pytest
from keras import initializers

from tpufit.models.keras.drawing import drawn


@pytest.mark.parametrize(
    "initializer",
    [
        initializers.GlorotUniform(seed=1),
        initializers.HeUniform(seed=2),
        initializers.VarianceScaling(2, "fan_out", "uniform", seed=3),
        initializers.RandomUniform(-0.1, 0.7, seed=4),
        initializers.RandomUniform(-np.arange(7, dtype="float32"), 1.0, seed=5),
        initializers.Constant(0.5),
    ],
)
def test_the_numbers_are_the_initializers_own(initializer):
    shape = (3, 5, 7)
    np.testing.assert_array_equal(
        drawn(initializer, shape, "float32"), initializer(shape, "float32"), strict=True
    )


def test_another_shape_needs_no_compile():
    drawn(initializers.GlorotUniform(seed=1), (3, 5, 7), "float32")
    with jax.no_tracing():
        assert drawn(initializers.GlorotUniform(seed=5), (11, 13), "float32").shape == (11, 13)


def test_a_generator_whose_numbers_depend_on_the_shape_is_left_alone(monkeypatch):
    shapes = []
    monkeypatch.setattr(
        initializers.RandomUniform, "__call__", lambda _, s, dtype: shapes.append(s)
    )
    with jax.default_prng_impl("rbg"):
        drawn(initializers.RandomUniform(seed=1), (3, 5), "float32")
    assert shapes == [(3, 5)]
