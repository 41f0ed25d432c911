"""What the built-in augmentations share: the entries that they act on, and argument checks."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from tpufit.data.augmenting import Stored
from tpufit.data.planes import is_color_image, spatial_axes
from tpufit.errors import TpufitError


class Augmentation:
    def __init__(self, keys: str | Sequence[str]) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(keys)
        if not self.keys:
            raise bad_argument("keys", keys, 'the names of the entries to change, as in ("x", "y")')

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    def _extent(self, example: Stored, least_axes: int = 2) -> tuple[int, ...]:
        """The sizes of the axes that are not channels, which all of `keys` must share."""
        try:
            shape = example[self.keys[0]].shape
            axes = max(spatial_axes(shape), least_axes)
            has_axes = axes <= len(shape) <= axes + 1 and not (axes == 3 and is_color_image(shape))
            if has_axes and all(example[key].shape[:axes] == shape[:axes] for key in self.keys[1:]):
                return tuple(shape[:axes])
        except KeyError:
            pass
        shapes = {name: tuple(value.shape) for name, value in example.items()}
        raise TpufitError(
            "bad-augment",
            f"{type(self).__name__} needs {list(self.keys)} to share at least {least_axes} axes "
            f"of space or time, but the example has {shapes}.",
            "Pass keys= with the names of images, clips or volumes, with any channels last.",
        )


def draw(rng: np.random.Generator, count: int) -> list[float]:
    """`rng.random(count)` gives up the interpreter lock, and getting it back costs far more."""
    return [rng.random() for _ in range(count)]


def bad_argument(name: str, value: object, expected: str) -> TpufitError:
    return TpufitError("bad-argument", f"{name} is {value!r}.", f"Pass {expected}.")


def check_number(name: str, value: Any, most: float) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise bad_argument(name, value, f"a number from 0 to {most:g}")
    return float(value)


def check_interval(name: str, value: Any, most: float = math.inf) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (0 < low <= high <= most and math.isfinite(high)):
        bound = f" <= {most:g}" if math.isfinite(most) else ""
        raise bad_argument(name, value, f"(low, high) with 0 < low <= high{bound}")
    return low, high
