import json
import random
from collections import deque

import keras
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpufit.training.callback_state import CallbackMemory

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
plain_data = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(scalars, inner)
)


class Remembering(keras.callbacks.Callback):
    def __init__(self, patience):
        super().__init__()
        self.patience, self.recent, self.handle = patience, deque(maxlen=2), object()


def carry_over(old, new, change):
    memory = CallbackMemory([old])
    change(old)
    states, arrays = memory.capture()
    CallbackMemory([keras.callbacks.History(), new]).restore(json.loads(json.dumps(states)), arrays)
    return new


@given(plain_data)
def test_plain_data_survives_json(value):
    new = carry_over(Remembering(1), Remembering(1), lambda old: setattr(old, "kept", value))
    assert repr(new.kept) == repr(value)


def test_state_is_restored_and_settings_are_not():
    def change(old):
        old.recent.extend([1, 2])
        old.best = [np.arange(500, dtype="float32"), np.float32(0.1)]
        old.rng = np.random.default_rng(3)

    new = carry_over(Remembering(1), Remembering(7), change)
    assert (new.patience, new.recent, new.recent.maxlen) == (7, deque([1, 2]), 2)
    np.testing.assert_array_equal(new.best[0], np.arange(500, dtype="float32"), strict=True)
    assert new.best[1] == np.float32(0.1)
    assert new.rng.random() == np.random.default_rng(3).random()


def test_older_random_generators_are_restored():
    def change(old):
        old.generators = [np.random.RandomState(3), random.Random(3)]

    restored = carry_over(Remembering(1), Remembering(1), change).generators
    assert [g.random() for g in restored] == [
        np.random.RandomState(3).random(),
        random.Random(3).random(),
    ]


def test_state_outlives_a_resume_with_the_same_callback():
    callback = Remembering(1)
    first = CallbackMemory([callback])
    callback.best = 0.5
    second = CallbackMemory([callback])
    second.restore(*first.capture())
    fresh = Remembering(1)
    CallbackMemory([fresh]).restore(*second.capture())
    assert fresh.best == 0.5
