"""Images, clips and volumes as stacks of 2-D planes, which is what OpenCV works on."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from tpufit.errors import TpufitError

_OPENCV_DTYPES = frozenset(map(np.dtype, ("uint8", "uint16", "int16", "float32", "float64")))
_MOST_CHANNELS = 4

Operation = Callable[[np.ndarray], np.ndarray]


def read_size(size: int | str | Sequence[int], most_axes: int = 2) -> tuple[int, ...]:
    """Read 224, "224x224" or (224, 224)."""
    parts = size.lower().split("x") if isinstance(size, str) else np.ravel(np.array(size, object))
    texts = [str(part).strip() for part in parts]
    if not 1 <= len(texts) <= most_axes or not all(t.isdecimal() and int(t) for t in texts):
        deep = ", or (depth, height, width)" if most_axes > 2 else ""
        raise TpufitError(
            "bad-argument", f"size is {size!r}.", f"Pass a side in pixels or (height, width){deep}."
        )
    return tuple(map(int, texts * 2 if len(texts) == 1 else texts))


def is_color_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] <= _MOST_CHANNELS


def spatial_axes(shape: tuple[int, ...]) -> int:
    """How many leading axes are not channels: 2 for (H, W[, C]) and 3 for (D, H, W[, C]).

    A third axis holds channels if it has at most four entries or is shorter than both others.
    """
    if len(shape) == 3:
        return 2 if is_color_image(shape) or shape[2] < min(shape[:2]) else 3
    return min(len(shape), 3)


def map_planes(operation: Operation, array: np.ndarray, axes: int) -> np.ndarray:
    """Apply an OpenCV `operation` to each (H, W) plane, for any dtype and any channels."""
    if axes == 3:
        return np.stack([map_planes(operation, plane, 2) for plane in array])
    if array.dtype not in _OPENCV_DTYPES:
        result = map_planes(operation, array.astype(np.float64), 2)
        return (result.round() if array.dtype.kind in "biu" else result).astype(array.dtype)
    if array.ndim == 3 and array.shape[2] > _MOST_CHANNELS:
        groups = np.split(array, range(_MOST_CHANNELS, array.shape[2], _MOST_CHANNELS), axis=2)
        return np.concatenate([map_planes(operation, group, 2) for group in groups], axis=2)
    result = operation(array)
    # OpenCV drops a channel axis of one.
    return result if result.ndim == array.ndim else result[..., None]


def map_labels(operation: Operation, array: np.ndarray, axes: int) -> np.ndarray:
    """Like `map_planes` for a nearest-neighbour `operation`, and exact for every dtype."""
    height, width = array.shape[axes - 2 : axes]
    origins = operation(np.arange(height * width, dtype=np.float64).reshape(height, width))
    flat = array.reshape(*array.shape[: axes - 2], height * width, *array.shape[axes:])
    return flat.take(origins.astype(np.intp), axis=axes - 2)


def interpolation(before: tuple[int, ...], after: tuple[int, int]) -> int:
    """Bilinear sampling is several times faster, and skips no pixel until it halves the size."""
    is_steep = before[0] > 2 * after[0] or before[1] > 2 * after[1]
    return cv2.INTER_AREA if is_steep else cv2.INTER_LINEAR


def resize(array: np.ndarray, size: tuple[int, int], axes: int) -> np.ndarray:
    method = interpolation(array.shape[axes - 2 : axes], size)
    return map_planes(lambda p: cv2.resize(p, size[::-1], interpolation=method), array, axes)


def flip(array: np.ndarray, axis: int, axes: int) -> np.ndarray:
    has_channels = array.ndim == axes + 1 and array.shape[-1] <= _MOST_CHANNELS
    if axis == axes - 1 and has_channels and array.dtype in _OPENCV_DTYPES:
        # NumPy would copy such a view a pixel at a time, ten times slower.
        return cv2.flip(array.reshape(-1, *array.shape[-2:]), 1).reshape(array.shape)
    return np.flip(array, axis)
