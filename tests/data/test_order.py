import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpufit.data.order import example_rng, example_rngs, permutation, shuffled_indices

seeds = st.integers(0, 2**64 - 1)


def splitmix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def test_the_permutation_is_pinned():
    assert permutation(10, 0, 0).tolist() == [7, 0, 8, 2, 3, 1, 6, 9, 4, 5]
    assert permutation(10, 7, 3).tolist() == [1, 5, 9, 0, 6, 7, 8, 3, 4, 2]


@given(st.integers(1, 200), seeds, st.integers(0, 10**6))
def test_the_permutation_is_the_documented_function(examples, seed, pass_number):
    gamma = 0x9E3779B97F4A7C15
    key = splitmix((splitmix((seed + gamma) % 2**64) + pass_number) % 2**64)
    expected = sorted(range(examples), key=lambda i: splitmix((key + i * gamma) % 2**64))
    assert permutation(examples, seed, pass_number).tolist() == expected


@given(st.integers(1, 50), st.integers(1, 70), seeds, st.integers(0, 20))
def test_every_pass_has_each_example_once_from_any_start(examples, batch_size, seed, start):
    steps = list(itertools.islice(shuffled_indices(examples, batch_size, seed), start + 60))
    assert {len(step) for step in steps} == {batch_size}
    stream = np.concatenate(steps)
    passes = stream[: len(stream) // examples * examples].reshape(-1, examples)
    assert (np.sort(passes) == np.arange(examples)).all()
    resumed = itertools.islice(shuffled_indices(examples, batch_size, seed, start), 60)
    assert np.array_equal(list(resumed), steps[start:])


def test_no_example_favours_a_place():
    counts = np.zeros((8, 8))
    for pass_number in range(4000):
        counts[np.arange(8), permutation(8, 1, pass_number)] += 1
    assert np.abs(counts - 500).max() < 90


def test_the_augmentation_randomness_is_pinned():
    assert example_rng(3, 5).random(2).tolist() == [0.08910064623458391, 0.33189185276481004]


@given(seeds, st.lists(st.integers(0, 2**50), max_size=5))
def test_a_reused_generator_equals_fresh_ones(seed, positions):
    def draw(rng):
        # An odd number of 32-bit draws leaves half a word behind in the generator.
        return [rng.integers(9, dtype=np.uint32), rng.random()]

    reused = [draw(rng) for rng in example_rngs(seed, positions)]
    assert reused == [draw(example_rng(seed, position)) for position in positions]
