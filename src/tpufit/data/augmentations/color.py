"""Brightness, contrast, saturation and hue, applied together as one affine map."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from tpufit.data.augmentations.base import Augmentation, check_number, draw
from tpufit.data.columns import Arrays

# NTSC's YIQ: the first row is brightness, and a colour's hue is its angle in the other two.
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


class RandomColor(Augmentation):
    """Change the colours. Whole numbers are rounded and clipped to their type; floats are not.

    Args:
        brightness: Values are multiplied by a factor within this much of 1.
        contrast: The same for their distance from the example's mean.
        saturation: The same for their distance from grey, where there are three channels.
        hue: Colours turn by up to this share of the colour circle either way, 0.5 at most.
        keys: The entries to change.
    """

    def __init__(
        self,
        brightness: float = 0.2,
        contrast: float = 0.2,
        saturation: float = 0.2,
        hue: float = 0.0,
        *,
        keys: str | Sequence[str] = ("x",),
    ) -> None:
        super().__init__(keys)
        self.brightness = check_number("brightness", brightness, 1)
        self.contrast = check_number("contrast", contrast, 1)
        self.saturation = check_number("saturation", saturation, 1)
        self.hue = check_number("hue", hue, 0.5)

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        axes = len(self._extent(example))
        draws = [2 * share - 1 for share in draw(rng, 4)]
        brightness, contrast = 1 + draws[0] * self.brightness, 1 + draws[1] * self.contrast
        saturation, angle = 1 + draws[2] * self.saturation, 2 * math.pi * draws[3] * self.hue
        cos, sin = saturation * math.cos(angle), saturation * math.sin(angle)
        tint = _FROM_YIQ @ np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ _TO_YIQ
        result = {}
        for key in self.keys:
            array = example[key]
            mix = tint if array.shape[axes:] == (3,) else np.ones((1, 1))
            result[key] = _recolored(array, mix, brightness, contrast)
        return result


def _recolored(array: np.ndarray, mix: np.ndarray, gain: float, contrast: float) -> np.ndarray:
    channels = len(mix)
    pixels = array.reshape(len(array), -1, channels)
    if array.dtype not in (np.uint8, np.float32):
        pixels = pixels.astype(np.float64)
    mean = sum(cv2.mean(pixels)[:channels]) / channels
    shift = np.full((channels, 1), gain * (1 - contrast) * mean)
    result = cv2.transform(pixels, np.hstack([gain * contrast * mix, shift])).reshape(array.shape)
    if result.dtype != array.dtype and array.dtype.kind in "iu":
        result = result.round().clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return result.astype(array.dtype, copy=False)
