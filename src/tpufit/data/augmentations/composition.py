"""Several augmentations as one."""

import numpy as np

from tpufit.data.augmentations.base import bad_argument
from tpufit.data.augmenting import augmented, takes_stored
from tpufit.data.columns import Arrays
from tpufit.data.source import Augment


class Compose:
    """Apply `steps` in turn. Each is a built-in augmentation or a function `(example, rng)`.

    Example:
        Compose(RandomFlip(), lambda example, rng: {"x": 255 - example["x"]})
    """

    def __init__(self, *steps: Augment) -> None:
        for step in steps:
            if not callable(step) or isinstance(step, type):
                raise bad_argument("A step", step, "each by itself, as in Compose(RandomFlip(), f)")
        self.steps = steps
        self._takes_stored = bool(steps) and takes_stored(steps[0])

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self.steps))})"

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        for step in self.steps:
            example = augmented(step, example, rng)
        return example
