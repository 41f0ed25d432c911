"""The usual photo augmentation, a resized crop and a mirror image, drawn straight into the batch.

The pixels are those of the separate steps. This way saves two copies and most of the time under
the interpreter lock, which is what limits a host with many cores.
"""

from collections.abc import Iterable, Mapping

import cv2
import numpy as np

from tpufit.data import planes
from tpufit.data.augmentations.composition import Compose
from tpufit.data.augmentations.geometry import RandomFlip, RandomResizedCrop
from tpufit.data.augmenting import Stored
from tpufit.data.columns import Arrays, Column
from tpufit.data.source import Augment


class FusedCrop:
    def __init__(self, crop: RandomResizedCrop, mirrors: bool) -> None:
        self._crop, self._mirrors = crop, mirrors

    @classmethod
    def of(cls, augment: Augment, columns: Mapping[str, Column]) -> "FusedCrop | None":
        """The equivalent of `augment`, if there is one for RGB images with labels."""
        x, labels = columns.get("x"), [c for name, c in columns.items() if name != "x"]
        if not x or (x.shape[2:], x.dtype) != ((3,), "uint8"):
            return None
        if any(len(label.shape) > 1 or label.is_ragged for label in labels):
            return None
        crop, *rest = (augment.steps or [None]) if type(augment) is Compose else [augment]
        if type(crop) is not RandomResizedCrop or crop.keys != ("x",) or len(rest) > 1:
            return None
        if rest and (type(rest[0]) is not RandomFlip or vars(rest[0]) != vars(RandomFlip())):
            return None
        return cls(crop, bool(rest))

    def fill(
        self, examples: Iterable[Stored], rngs: Iterable[np.random.Generator], out: Arrays
    ) -> None:
        size, labels = self._crop.size, [(n, rows) for n, rows in out.items() if n != "x"]
        plans = []
        for row, (target, example, rng) in enumerate(zip(out["x"], examples, rngs, strict=True)):
            image = example["x"]
            box = self._crop.choose_box(image.shape[0], image.shape[1], rng)
            plans.append((image, box, target, self._mirrors and rng.random() < 0.5))
            for name, rows in labels:
                rows[row] = example[name]
        # Apart from the Python above, so that a thread back from OpenCV seldom finds the lock held.
        for image, box, target, is_mirrored in plans:
            pixels = image[box.slices] if isinstance(image, np.ndarray) else image.crop(box, size)
            method = planes.interpolation(pixels.shape, size)
            cv2.resize(pixels, size[::-1], target, interpolation=method)
            if is_mirrored:
                cv2.flip(target, 1, target)
