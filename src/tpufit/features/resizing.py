"""Stretch pictures and volumes to a size, averaging where they shrink."""

from collections.abc import Sequence

import numpy as np

OPENCV = "opencv-python-headless>=4.10"


def resize_image(pixels: np.ndarray, size: Sequence[int] | None) -> np.ndarray:
    """Stretch `pixels` to (height, width). None leaves them as they are."""
    if size is None or pixels.shape[:2] == tuple(size):
        return pixels
    import cv2

    height, width = size
    shrinks = height < pixels.shape[0] or width < pixels.shape[1]
    return cv2.resize(
        pixels, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    )


def resize_volume(voxels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Stretch the first three axes to `size` with a triangle filter; gives float32."""
    voxels = voxels.astype(np.float32, copy=False)
    # The axis that shrinks most goes first, which leaves the least work for the others.
    for axis in sorted(range(3), key=lambda axis: size[axis] / voxels.shape[axis]):
        if voxels.shape[axis] != size[axis]:
            voxels = mix_along(voxels, _triangle_weights(voxels.shape[axis], size[axis]), axis)
    return voxels


def mix_along(voxels: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    """Replace the slices along `axis` by weighted sums of them, one for each row of `weights`."""
    return np.moveaxis(np.tensordot(weights.astype(np.float32), voxels, (1, axis)), 0, axis)


def _triangle_weights(before: int, after: int) -> np.ndarray:
    scale = before / after
    centres = (np.arange(after) + 0.5) * scale - 0.5
    distances = np.abs(np.arange(before) - centres[:, None]) / max(scale, 1)
    weights = np.maximum(0, 1 - distances)
    return weights / weights.sum(axis=1, keepdims=True)
