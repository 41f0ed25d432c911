"""The data order as a function of (examples, seed, step).

Training reads an endless stream: one permutation of the examples after another, cut into full
batches. A batch may span two passes, so nothing is dropped and no batch is short. Stored runs
resume by this function, so it must never change; it uses no library's random numbers for that
reason.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)

# Gives the next random number from 0 up to 1.
Draw = Callable[[], float]
_User = TypeVar("_User")

_this_thread = threading.local()


def permutation(examples: int, seed: int, pass_number: int) -> np.ndarray:
    key = _mix(_mix(np.array([seed], np.uint64) + _GOLDEN_GAMMA) + np.uint64(pass_number))
    # The sort keys are distinct, so every sorting algorithm gives the same answer.
    return np.argsort(_mix(key + np.arange(examples, dtype=np.uint64) * _GOLDEN_GAMMA))


def shuffled_indices(
    examples: int, batch_size: int, seed: int, start_step: int = 0
) -> Iterator[np.ndarray]:
    """The example indices of each step from `start_step` on."""
    pass_number, offset = divmod(start_step * batch_size, examples)
    waiting = permutation(examples, seed, pass_number)[offset:]
    while True:
        while len(waiting) < batch_size:
            pass_number += 1
            waiting = np.concatenate([waiting, permutation(examples, seed, pass_number)])
        yield waiting[:batch_size]
        waiting = waiting[batch_size:]


def example_rng(seed: int, position: int) -> np.random.Generator:
    """The random numbers that augment the example at `position` in the stream."""
    return np.random.Generator(np.random.Philox(key=np.array([seed, position], np.uint64)))


def example_rngs(seed: int, positions: Iterable[int]) -> Iterator[np.random.Generator]:
    """`example_rng` for each position, several times faster: one generator is set anew."""
    rng = example_rng(seed, 0)
    return _at_each(seed, positions, rng.bit_generator, rng)


def example_draws(seed: int, positions: Iterable[int]) -> Iterator[Draw]:
    """`example_rng(...).random` for each position, in half the time. A thread has one at a time."""
    if not hasattr(_this_thread, "bits"):
        _this_thread.bits = np.random.Philox(0)
        _this_thread.draw = np.random.RandomState(_this_thread.bits).rand
    return _at_each(seed, positions, _this_thread.bits, _this_thread.draw)


def _at_each(
    seed: int, positions: Iterable[int], bits: np.random.BitGenerator, user: _User
) -> Iterator[_User]:
    """Yield the `user` of `bits`, with those set to the start of each position's numbers."""
    key, zeros = [seed, 0], [0] * 4
    # NumPy reads lists three times as fast as the arrays in a state of its own making.
    state = {
        "bit_generator": "Philox",
        "state": {"counter": zeros, "key": key},
        "buffer": zeros,
        "buffer_pos": len(zeros),
        "has_uint32": 0,
        "uinteger": 0,
    }
    for position in positions:
        key[1] = position
        bits.state = state
        yield user


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, a bijection on 64-bit integers."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
