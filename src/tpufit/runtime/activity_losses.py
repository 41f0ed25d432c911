"""Before 3.14, Keras sums an activity regularizer over the batch; since then it takes the mean."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras

from tpufit.runtime.keras_internals import all_layers, keras_is_before


@contextlib.contextmanager
def activity_losses_of_a_part(model: keras.Model, share: float) -> Iterator[None]:
    """Make the activity losses of `share` of a batch's rows an estimate of the whole batch's."""
    layers = all_layers(model) if keras_is_before(3, 14) else []
    originals = [(layer, r) for layer in layers if (r := layer.activity_regularizer) is not None]
    for layer, regularizer in originals:
        vars(layer)["activity_regularizer"] = functools.partial(_scaled, regularizer, 1 / share)
    try:
        yield
    finally:
        for layer, regularizer in originals:
            vars(layer)["activity_regularizer"] = regularizer


def _scaled(regularizer: Any, factor: float, output: Any) -> Any:
    return factor * regularizer(output)
