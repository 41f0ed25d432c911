"""Crops, flips and rotation."""

import functools
import math
from collections.abc import Sequence

import cv2
import numpy as np

from tpufit.data import planes
from tpufit.data.augmentations.base import Augmentation, check_interval, check_number, draw
from tpufit.data.augmenting import Stored
from tpufit.data.columns import Arrays, role_of
from tpufit.data.encoded_images import Box, StoredImage
from tpufit.errors import check_choice, check_count

_CROP_ATTEMPTS = 10
_AXES_FROM_THE_END = {"horizontal": 1, "vertical": 2, "depth": 3}


class RandomResizedCrop(Augmentation):
    """Cut out a random box and stretch it to `size`, which is a side or (height, width).

    As the first step on stored JPEGs, it decodes only what the box needs.

    Args:
        scale: The range of the box's share of the area.
        ratio: The range of the box's width over its height.
        keys: The entries to change. Those outside `x` are masks, whose values are never blended.
    """

    _takes_stored = True

    def __init__(
        self,
        size: int | str | Sequence[int],
        *,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        keys: str | Sequence[str] = ("x",),
    ) -> None:
        super().__init__(keys)
        height, width = planes.read_size(size)
        self.size = (height, width)
        self.scale, self.ratio = check_interval("scale", scale, 1), check_interval("ratio", ratio)

    def __call__(self, example: Stored, rng: np.random.Generator) -> Arrays:
        extent = self._extent(example)
        box = self.choose_box(extent[-2], extent[-1], rng)
        return {key: self._cut(key, example[key], box, len(extent)) for key in self.keys}

    def choose_box(self, height: int, width: int, rng: np.random.Generator) -> Box:
        (smallest, largest), (narrowest, widest) = self.scale, self.ratio
        for _ in range(_CROP_ATTEMPTS):
            share, aspect, down, across = draw(rng, 4)
            area = height * width * (smallest + share * (largest - smallest))
            ratio = narrowest * (widest / narrowest) ** aspect
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
                return Box(top, left, rows, columns)
        rows = max(1, min(height, round(width / narrowest)))
        columns = max(1, min(width, round(height * widest)))
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)

    def _cut(self, key: str, value: np.ndarray | StoredImage, box: Box, axes: int) -> np.ndarray:
        if isinstance(value, StoredImage):
            pixels = value.crop(box, self.size)
        else:
            pixels = value[(slice(None),) * (axes - 2) + box.slices]
        if _is_mask(key):
            nearest = functools.partial(
                cv2.resize, dsize=self.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT
            )
            return planes.map_labels(nearest, pixels, axes)
        return planes.resize(pixels, self.size, axes)


class RandomCrop(Augmentation):
    """Cut out a random box of `size`: a side, (height, width), or (depth or frames, height, width).

    Args:
        padding: Zeros added first at both ends of each cropped axis. With the example's own
            size, this shifts it and keeps its shape. An axis that is too short is padded too.
        keys: The entries to change.
    """

    def __init__(
        self,
        size: int | str | Sequence[int],
        *,
        padding: int = 0,
        keys: str | Sequence[str] = ("x",),
    ) -> None:
        super().__init__(keys)
        self.size = planes.read_size(size, most_axes=3)
        self.padding = check_count("padding", padding, 0)

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        extent = self._extent(example, len(self.size))
        kept = extent[: len(extent) - len(self.size)]
        source, target = [slice(None)] * len(kept), [slice(None)] * len(kept)
        draws = draw(rng, len(self.size))
        for have, want, share in zip(extent[len(kept) :], self.size, draws, strict=True):
            first, last = min(0, have - want) - self.padding, max(0, have - want) + self.padding
            start = first + int(share * (last - first + 1))
            low = max(start, 0)
            high = max(low, min(start + want, have))
            source.append(slice(low, high))
            target.append(slice(low - start, high - start))
        result = {}
        for key in self.keys:
            result[key] = piece = example[key][tuple(source)]
            shape = (*kept, *self.size, *piece.shape[len(extent) :])
            if piece.shape != shape:
                result[key] = np.zeros(shape, piece.dtype)
                result[key][tuple(target)] = piece
        return result


class RandomFlip(Augmentation):
    """Mirror along each of `directions`, half of the time.

    Args:
        directions: "horizontal" (the default), "vertical", and "depth" for slices or frames.
        keys: The entries to change.
    """

    def __init__(self, *directions: str, keys: str | Sequence[str] = ("x",)) -> None:
        super().__init__(keys)
        self.directions = directions or ("horizontal",)
        for direction in self.directions:
            check_choice("A direction", direction, tuple(_AXES_FROM_THE_END))

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        axes = len(self._extent(example, 3 if "depth" in self.directions else 2))
        result = {key: example[key] for key in self.keys}
        for direction in self.directions:
            if rng.random() < 0.5:
                axis = axes - _AXES_FROM_THE_END[direction]
                result = {key: planes.flip(array, axis, axes) for key, array in result.items()}
        return result


class RandomRotation(Augmentation):
    """Turn about the centre by up to `degrees` either way, filling corners with a mirror image.

    Args:
        keys: The entries to change. Those outside `x` are masks, whose values are never blended.
    """

    def __init__(self, degrees: float, *, keys: str | Sequence[str] = ("x",)) -> None:
        super().__init__(keys)
        self.degrees = check_number("degrees", degrees, 180)

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        extent = self._extent(example)
        height, width = extent[-2:]
        angle = (2 * rng.random() - 1) * self.degrees
        turn = functools.partial(
            cv2.warpAffine,
            M=cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, 1),
            dsize=(width, height),
            borderMode=cv2.BORDER_REFLECT_101,
        )
        nearest = functools.partial(turn, flags=cv2.INTER_NEAREST)
        return {
            key: planes.map_labels(nearest, example[key], len(extent))
            if _is_mask(key)
            else planes.map_planes(turn, example[key], len(extent))
            for key in self.keys
        }


def _is_mask(key: str) -> bool:
    return role_of(key) != "x"
