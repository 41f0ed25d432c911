"""Built-in augmentations of RGB photos, made in the batch itself with few turns at the interpreter.

The pixels are those that the steps give one example at a time. But Python runs several times slower
once OpenCV has had the caches, so all the draws and arithmetic of a task come first, and then loops
that do little but call OpenCV, which releases the lock.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from tpufit.columns import Column
from tpufit.data.augmentations import (
    RandomColor,
    RandomErasing,
    RandomFlip,
    RandomResizedCrop,
    RandomRotation,
    interpolation,
    steps_of,
    takes_stored,
    tints,
    turn_about_centre,
)
from tpufit.data.order import example_rng, example_rngs
from tpufit.data.source import Augment
from tpufit.store.encoded_images import Box
from tpufit.store.stored_columns import StoredImage

_Choose = Callable[[np.random.Generator], Any]
# Changes the images in place, given what was chosen for each.
_Apply = Callable[[np.ndarray, Sequence[Any]], None]

_this_thread = threading.local()


class FusedSteps:
    """Any flips, rotations, colours and erasing of `x`, after an optional `RandomResizedCrop`."""

    def __init__(
        self, crop: RandomResizedCrop | None, stages: list[tuple[_Choose, _Apply]]
    ) -> None:
        self.crop, self._stages = crop, stages

    @classmethod
    def of(cls, augment: Augment, columns: Mapping[str, Column]) -> "FusedSteps | None":
        """The equivalent of `augment`, if there is one for RGB images with labels."""
        x, labels = columns.get("x"), [c for name, c in columns.items() if name != "x"]
        if not x or (x.shape[2:], x.dtype) != ((3,), "uint8"):
            return None
        if any(len(label.shape) > 1 or label.is_ragged for label in labels):
            return None
        steps: list[Any] = steps_of(augment)
        if not steps or any(getattr(step, "keys", None) != ("x",) for step in steps):
            return None
        is_cropped = type(steps[0]) is RandomResizedCrop and takes_stored(augment)
        crop = steps.pop(0) if is_cropped else None
        if not crop and x.is_ragged:
            return None
        height, width = crop.size if crop else x.shape[:2]
        stages: list[tuple[_Choose, _Apply]] = []
        for step in steps:
            if type(step) is RandomFlip and "depth" not in step.directions:
                stages += [(step._is_mirrored, _FLIPS[name]) for name in step.directions]
            elif type(step) is RandomRotation:
                stages.append((step._choose_angle, _rotate))
            elif type(step) is RandomColor:
                stages.append((step._choose_amounts, _recolor))
            elif type(step) is RandomErasing:
                stages.append((functools.partial(step._choose_box, height, width), _erase))
            else:
                return None
        return cls(crop, stages)

    def fill(
        self,
        images: Sequence[np.ndarray | StoredImage],
        seed: int,
        positions: list[int],
        out: np.ndarray,
    ) -> None:
        """Crop the `images` into the contiguous `out`, and change them there.

        Without a crop, `out` has the pixels already.
        """
        if not hasattr(_this_thread, "rng"):
            _this_thread.rng = example_rng(0, 0)
        crop, boxes = self.crop, []
        choices: list[tuple[_Choose, list[Any]]] = [(choose, []) for choose, _ in self._stages]
        for row, rng in enumerate(example_rngs(seed, positions, _this_thread.rng)):
            if crop:
                shape = images[row].shape
                boxes.append(crop.choose_box(shape[0], shape[1], rng))
            for choose, chosen in choices:
                chosen.append(choose(rng))
        if crop:
            _crop(images, boxes, crop.size, out)
        for (_, apply), (_, chosen) in zip(self._stages, choices, strict=True):
            apply(out, chosen)


def _crop(
    images: Sequence[np.ndarray | StoredImage],
    boxes: list[Box],
    size: tuple[int, int],
    out: np.ndarray,
) -> None:
    plans = []
    for image, box, target in zip(images, boxes, out, strict=True):
        pixels, fetch = (
            (box.cut(image), None) if isinstance(image, np.ndarray) else image.plan_crop(box, size)
        )
        plans.append((fetch, pixels, target, interpolation(pixels.shape, size), image, box))
    resize, backwards = cv2.resize, size[::-1]
    for fetch, pixels, target, method, image, box in plans:
        if fetch:
            try:
                fetch()
            except ValueError:
                pixels = image.crop(box, size)
                method = interpolation(pixels.shape, size)
        resize(pixels, backwards, target, 0.0, 0.0, method)


def _mirror(images: np.ndarray, are_mirrored: Sequence[bool]) -> None:
    """Neighbours are one tall picture, and take one call."""
    height, lines = images.shape[1], images.reshape(-1, *images.shape[2:])
    runs, end = [], 0
    for is_mirrored, neighbours in itertools.groupby(are_mirrored):
        start, end = end, end + height * len(list(neighbours))
        if is_mirrored:
            runs.append(lines[start:end])
    for run in runs:
        cv2.flip(run, 1, run)


def _turn_over(images: np.ndarray, are_mirrored: Sequence[bool]) -> None:
    for image in list(itertools.compress(images, are_mirrored)):
        cv2.flip(image, 0, image)


def _rotate(images: np.ndarray, angles: Sequence[float]) -> None:
    height, width = images.shape[1:3]
    matrices = np.array([turn_about_centre(height, width, angle) for angle in angles])
    warp, size = cv2.warpAffine, (width, height)
    method, border = cv2.INTER_LINEAR, cv2.BORDER_REFLECT_101
    for image, matrix in list(zip(images, matrices, strict=True)):
        warp(image, matrix, size, image, method, border)


def _recolor(images: np.ndarray, amounts: Sequence[tuple[float, float, float, float]]) -> None:
    rows, transform = list(images), cv2.transform
    means = [sum(mean[:3]) / 3 for mean in list(map(cv2.mean, rows))]
    gain, contrast, cos, sin = np.array(amounts).T
    matrices = np.empty((len(rows), 3, 4))
    matrices[:, :, :3] = (gain * contrast)[:, None, None] * tints(cos, sin)
    matrices[:, :, 3] = (gain * (1 - contrast) * means)[:, None]
    for image, matrix in list(zip(rows, matrices, strict=True)):
        transform(image, matrix, image)


def _erase(images: np.ndarray, boxes: Sequence[Box | None]) -> None:
    count = images.shape[1] * images.shape[2]
    for row, box in enumerate(boxes):
        if box:
            image, (top, left, height, width) = images[row], box
            red, green, blue, _ = cv2.sumElems(image)
            mean = (red // count, green // count, blue // count)
            cv2.rectangle(image, (left, top, width, height), mean, cv2.FILLED)


_FLIPS = {"horizontal": _mirror, "vertical": _turn_over}
