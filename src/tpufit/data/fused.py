"""Built-in augmentations of RGB photos, made in the batch itself with few turns at the interpreter.

The pixels are those that the steps give one example at a time. But Python runs several times slower
once OpenCV has had the caches, so all the draws and arithmetic of a task come first, and then loops
that do little but call OpenCV, which releases the lock.
"""

import functools
import itertools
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
    random_box,
    steps_of,
    takes_stored,
    tints,
    turn_about_centre,
)
from tpufit.data.order import Draw, example_draws
from tpufit.data.source import Augment
from tpufit.store.encoded_images import Box
from tpufit.store.stored_columns import StoredImage

_Choose = Callable[[Draw], Any]
_Call = tuple[Callable[..., object], tuple[Any, ...]]
# The calls that will change the images in place, given what was chosen for each.
_Plan = Callable[[np.ndarray, Sequence[Any]], list[_Call]]


class FusedSteps:
    """Any flips, rotations, colours and erasing of `x`, after an optional `RandomResizedCrop`."""

    def __init__(self, crop: RandomResizedCrop | None, stages: list[tuple[_Choose, _Plan]]) -> None:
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
        stages: list[tuple[_Choose, _Plan]] = []
        for step in steps:
            if type(step) is RandomFlip and "depth" not in step.directions:
                stages += [(step._is_mirrored, _FLIPS[name]) for name in step.directions]
            elif type(step) is RandomRotation:
                stages.append((step._choose_angle, _plan_turns))
            elif type(step) is RandomColor:
                stages.append((step._choose_amounts, _plan_colors))
            elif type(step) is RandomErasing:
                stages.append((functools.partial(step._choose_box, height, width), _plan_erasing))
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
        crop, boxes = self.crop, []
        choices: list[tuple[_Choose, list[Any]]] = [(choose, []) for choose, _ in self._stages]
        for row, draw in enumerate(example_draws(seed, positions)):
            if crop:
                shape = images[row].shape
                boxes.append(random_box(shape[0], shape[1], crop.scale, crop.ratio, draw))
            for choose, chosen in choices:
                chosen.append(choose(draw))
        stages = [
            (plan, chosen) for (_, plan), (_, chosen) in zip(self._stages, choices, strict=True)
        ]
        # Mirrors straight after a crop are made while its pixels are in the cache.
        has_mirrors = crop and stages and stages[0][0] is _plan_mirrors
        runs = _mirrored_runs(out, stages.pop(0)[1]) if has_mirrors else [None] * len(out)
        calls = [call for plan, chosen in stages for call in plan(out, chosen)]
        if crop:
            _crop(images, boxes, crop.size, runs, out)
        for function, arguments in calls:
            function(*arguments)


def _crop(
    images: Sequence[Any],
    boxes: list[Box],
    size: tuple[int, int],
    mirrored_runs: Sequence[np.ndarray | None],
    out: np.ndarray,
) -> None:
    plans = [
        (box.cut(image), None) if isinstance(image, np.ndarray) else image.plan_crop(box, size)
        for image, box in zip(images, boxes, strict=True)
    ]
    methods = [interpolation(plan[0].shape, size) if plan else 0 for plan in plans]
    resize, flip, backwards = cv2.resize, cv2.flip, size[::-1]
    work = zip(plans, methods, list(out), mirrored_runs, strict=True)
    for row, (plan, method, target, run) in enumerate(work):
        pixels, fetch = plan or (None, None)
        if fetch:  # Not by `fetched`, whose call would hold the lock for every photo.
            try:
                fetch()
            except ValueError:
                pixels = None
        if pixels is None:
            pixels = images[row].crop(boxes[row], size)
            method = interpolation(pixels.shape, size)
        resize(pixels, backwards, target, 0.0, 0.0, method)
        if run is not None:
            flip(run, 1, run)


def _mirrored_runs(images: np.ndarray, are_mirrored: Sequence[bool]) -> list[np.ndarray | None]:
    """Mirrored neighbours are one tall picture, for one call. Each is listed at its last row."""
    height, lines = images.shape[1], images.reshape(-1, *images.shape[2:])
    runs: list[np.ndarray | None] = [None] * len(images)
    start = 0
    for end, is_mirrored in enumerate([*are_mirrored, False]):
        if not is_mirrored:
            if start < end:
                runs[end - 1] = lines[start * height : end * height]
            start = end + 1
    return runs


def _plan_mirrors(images: np.ndarray, are_mirrored: Sequence[bool]) -> list[_Call]:
    runs = _mirrored_runs(images, are_mirrored)
    return [(cv2.flip, (run, 1, run)) for run in runs if run is not None]


def _plan_upside_downs(images: np.ndarray, are_mirrored: Sequence[bool]) -> list[_Call]:
    return [(cv2.flip, (image, 0, image)) for image in itertools.compress(images, are_mirrored)]


def _plan_turns(images: np.ndarray, angles: Sequence[float]) -> list[_Call]:
    height, width = images.shape[1:3]
    matrices = np.array([turn_about_centre(height, width, angle) for angle in angles])
    size, method, border = (width, height), cv2.INTER_LINEAR, cv2.BORDER_REFLECT_101
    return [
        (cv2.warpAffine, (image, matrix, size, image, method, border))
        for image, matrix in zip(images, matrices, strict=True)
    ]


def _plan_colors(images: np.ndarray, amounts: Sequence[tuple[float, ...]]) -> list[_Call]:
    gain, contrast, cos, sin = np.array(amounts).T
    matrices = np.empty((len(images), 3, 4))
    matrices[:, :, :3] = (gain * contrast)[:, None, None] * tints(cos, sin)
    shifts = (gain * (1 - contrast)).tolist()
    return [(_recolor, row) for row in zip(images, matrices, shifts, strict=True)]


def _recolor(image: np.ndarray, matrix: np.ndarray, share_of_mean: float) -> None:
    matrix[0, 3] = matrix[1, 3] = matrix[2, 3] = share_of_mean * (sum(cv2.mean(image)[:3]) / 3)
    cv2.transform(image, matrix, image)


def _plan_erasing(images: np.ndarray, boxes: Sequence[Box | None]) -> list[_Call]:
    count = images.shape[1] * images.shape[2]
    return [
        (_erase, (images[row], (box.left, box.top, box.width, box.height), count))
        for row, box in enumerate(boxes)
        if box
    ]


def _erase(image: np.ndarray, rectangle: tuple[int, int, int, int], count: int) -> None:
    red, green, blue, _ = cv2.sumElems(image)
    cv2.rectangle(image, rectangle, (red // count, green // count, blue // count), cv2.FILLED)


_FLIPS = {"horizontal": _plan_mirrors, "vertical": _plan_upside_downs}
