"""The built-in augmentations, public as `tpufit.augment`, and how any augmentation is run.

Images, clips and volumes are stacks of 2-D planes here, which is what OpenCV works on. Only
`rng.random` is drawn, the one distribution that is a fixed function of the generator's bits, so
that a NumPy upgrade cannot change what a resumed run sees.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from math import floor, sqrt
from numbers import Real
from typing import Any

import cv2
import numpy as np

from tpufit.columns import Arrays, role_of
from tpufit.data.layouts import MOST_CHANNELS
from tpufit.data.library_transforms import adapted
from tpufit.data.order import Draw
from tpufit.data.source import Augment, StoredExample
from tpufit.errors import TpufitError, bad_argument, check_choice, check_count
from tpufit.store.encoded_images import Box
from tpufit.store.stored_columns import StoredImage

# NTSC's YIQ: the first row is brightness, and a colour's hue is its angle in the other two.
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)
_CROP_ATTEMPTS = range(10)
# `Box` without its constructor in Python, for the loop that every photo goes through.
_box: Callable[[tuple[int, ...]], Any] = functools.partial(tuple.__new__, Box)
_ERASED_RATIOS = (0.3, 1 / 0.3)
_AXES_FROM_THE_END = {"horizontal": 1, "vertical": 2, "depth": 3}
_OPENCV_DTYPES = frozenset(map(np.dtype, ("uint8", "uint16", "int16", "float32", "float64")))

_Operation = Callable[[np.ndarray], np.ndarray]


class Compose:
    """Apply `steps` in turn. Each is a built-in augmentation, a function `(example, rng)`, or an
    Albumentations or torchvision transform.

    Example:
        def invert(example, rng):
            return {"x": 255 - example["x"]} if rng.random() < 0.5 else {}

        augment = tpufit.augment.Compose(tpufit.augment.RandomFlip(), invert)
        job = tpufit.Job(model=build, data=dataset, augment=augment)
    """

    def __init__(self, *steps: Augment) -> None:
        for step in steps:
            if not callable(step) or isinstance(step, type):
                raise bad_argument(
                    "A step", step, "Pass each by itself, as in Compose(RandomFlip(), f)."
                )
        self.steps = tuple(map(adapted, steps))
        self._takes_stored = bool(steps) and takes_stored(steps[0])

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self.steps))})"

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        for step in self.steps:
            example = augmented(step, example, rng)
        return example


class _Augmentation:
    def __init__(self, keys: str | Sequence[str]) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(keys)
        if not self.keys:
            raise bad_argument(
                "keys", keys, 'Pass the names of the entries to change, as in ("x", "y").'
            )

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    def _extent(self, example: StoredExample, least_axes: int = 2) -> tuple[int, ...]:
        """The sizes of the axes that are not channels, which all of `keys` must share."""
        try:
            shape = example[self.keys[0]].shape
            axes = max(_spatial_axes(shape), least_axes)
            has_axes = axes <= len(shape) <= axes + 1 and not (axes == 3 and _is_color_image(shape))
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


class RandomResizedCrop(_Augmentation):
    """Cut out a random box and stretch it to `size`, which is a side or (height, width).

    As the first step on stored JPEGs, it decodes only what the box needs.

    Example:
        augment = tpufit.augment.RandomResizedCrop(224, scale=(0.35, 1.0))
        job = tpufit.Job(model=build, data=dataset, augment=augment)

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
        height, width = read_size(size)
        self.size = (height, width)
        self.scale, self.ratio = _check_interval("scale", scale, 1), _check_interval("ratio", ratio)

    def __call__(self, example: StoredExample, rng: np.random.Generator) -> Arrays:
        extent = self._extent(example)
        box = self.choose_box(extent[-2], extent[-1], rng)
        return {key: self._cut(key, example[key], box, len(extent)) for key in self.keys}

    def choose_box(self, height: int, width: int, rng: np.random.Generator) -> Box:
        """The box that a call with `rng` cuts from an image of this size.

        Example:
            crop = tpufit.augment.RandomResizedCrop(224)
            top, left, height, width = crop.choose_box(480, 640, np.random.default_rng(0))
        """
        return random_box(height, width, self.scale, self.ratio, rng.random)

    def _cut(self, key: str, value: np.ndarray | StoredImage, box: Box, axes: int) -> np.ndarray:
        if isinstance(value, StoredImage):
            pixels = value.crop(box, self.size)
        else:
            pixels = value[(slice(None),) * (axes - 2) + box.slices]
        if _is_mask(key):
            nearest = functools.partial(
                cv2.resize, dsize=self.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT
            )
            return _map_labels(nearest, pixels, axes)
        return _resize(pixels, self.size, axes)


class RandomCrop(_Augmentation):
    """Cut out a random box of `size`: a side, (height, width), or (depth or frames, height, width).

    Example:
        tpufit.Job(model=build, data=dataset, augment=tpufit.augment.RandomCrop(32, padding=4))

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
        self.size = read_size(size, most_axes=3)
        self.padding = check_count("padding", padding, 0)

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        extent = self._extent(example, len(self.size))
        kept = extent[: len(extent) - len(self.size)]
        source, target = [slice(None)] * len(kept), [slice(None)] * len(kept)
        draws = _draw(rng, len(self.size))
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


class RandomFlip(_Augmentation):
    """Mirror along each of `directions`, half of the time.

    Example:
        augment = tpufit.augment.RandomFlip("horizontal", "vertical")
        job = tpufit.Job(model=build, data=dataset, augment=augment)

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
            if self._is_mirrored(rng.random):
                axis = axes - _AXES_FROM_THE_END[direction]
                result = {key: _flip(array, axis, axes) for key, array in result.items()}
        return result

    def _is_mirrored(self, draw: Draw) -> bool:
        return draw() < 0.5


class RandomRotation(_Augmentation):
    """Turn about the centre by up to `degrees` either way, filling corners with a mirror image.

    Example:
        tpufit.Job(model=build, data=dataset, augment=tpufit.augment.RandomRotation(15))

    Args:
        keys: The entries to change. Those outside `x` are masks, whose values are never blended.
    """

    def __init__(self, degrees: float, *, keys: str | Sequence[str] = ("x",)) -> None:
        super().__init__(keys)
        self.degrees = _check_number("degrees", degrees, 180)

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        extent = self._extent(example)
        height, width = extent[-2:]
        turn = functools.partial(
            cv2.warpAffine,
            M=np.array(turn_about_centre(height, width, self._choose_angle(rng.random))),
            dsize=(width, height),
            borderMode=cv2.BORDER_REFLECT_101,
        )
        nearest = functools.partial(turn, flags=cv2.INTER_NEAREST)
        return {
            key: _map_labels(nearest, example[key], len(extent))
            if _is_mask(key)
            else map_planes(turn, example[key], len(extent))
            for key in self.keys
        }

    def _choose_angle(self, draw: Draw) -> float:
        return (2 * draw() - 1) * self.degrees


class RandomColor(_Augmentation):
    """Change the colours. Whole numbers are rounded and clipped to their type; floats are not.

    Example:
        augment = tpufit.augment.RandomColor(brightness=0.4, hue=0.05)
        job = tpufit.Job(model=build, data=dataset, augment=augment)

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
        self.brightness = _check_number("brightness", brightness, 1)
        self.contrast = _check_number("contrast", contrast, 1)
        self.saturation = _check_number("saturation", saturation, 1)
        self.hue = _check_number("hue", hue, 0.5)

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        axes = len(self._extent(example))
        brightness, contrast, cos, sin = self._choose_amounts(rng.random)
        tint = tints(cos, sin)
        result = {}
        for key in self.keys:
            array = example[key]
            mix = tint if array.shape[axes:] == (3,) else np.ones((1, 1))
            result[key] = _recolored(array, mix, brightness, contrast)
        return result

    def _choose_amounts(self, draw: Draw) -> tuple[float, float, float, float]:
        """The factors of brightness and contrast, and the arguments of `tints`."""
        brightness = 1 + (2 * draw() - 1) * self.brightness
        contrast = 1 + (2 * draw() - 1) * self.contrast
        saturation = 1 + (2 * draw() - 1) * self.saturation
        angle = 2 * math.pi * (2 * draw() - 1) * self.hue
        return brightness, contrast, saturation * math.cos(angle), saturation * math.sin(angle)


class RandomErasing(_Augmentation):
    """Paint a random box in the example's mean colour, in a share `chance` of the examples.

    Example:
        tpufit.Job(model=build, data=dataset, augment=tpufit.augment.RandomErasing(0.5))

    Args:
        scale: The range of the box's share of the area.
        keys: The entries to change.
    """

    def __init__(
        self,
        chance: float = 0.25,
        *,
        scale: tuple[float, float] = (0.02, 0.25),
        keys: str | Sequence[str] = ("x",),
    ) -> None:
        super().__init__(keys)
        self.chance = _check_number("chance", chance, 1)
        self.scale = _check_interval("scale", scale, 1)

    def __call__(self, example: Arrays, rng: np.random.Generator) -> Arrays:
        extent = self._extent(example)
        box = self._choose_box(extent[-2], extent[-1], rng.random)
        if box is None:
            return {}
        result = {key: example[key].copy() for key in self.keys}
        for array in result.values():
            mean = array.mean(tuple(range(len(extent))))
            array[(slice(None),) * (len(extent) - 2) + box.slices] = mean
        return result

    def _choose_box(self, height: int, width: int, draw: Draw) -> Box | None:
        if draw() >= self.chance:
            return None
        return random_box(height, width, self.scale, _ERASED_RATIOS, draw)


def decoded(example: StoredExample) -> Arrays:
    return {n: v.decode() if isinstance(v, StoredImage) else v for n, v in example.items()}


def steps_of(augment: Augment | None) -> list[Augment]:
    """The steps in the order in which they run, out of any `Compose`."""
    if isinstance(augment, Compose) and type(augment).__call__ is Compose.__call__:
        return [inner for step in augment.steps for inner in steps_of(step)]
    return [] if augment is None else [augment]


def takes_stored(augment: Augment) -> bool:
    """Whether `augment` starts by cropping and resizing, and so decodes what it needs itself."""
    return getattr(augment, "_takes_stored", False) is True


def augmented(augment: Augment, example: StoredExample, rng: np.random.Generator) -> Arrays:
    """`example` with the entries that `augment` returned."""
    try:
        result = augment(dict(example), rng)
    except TypeError as error:
        # With no frame below this one, the call itself failed and not the user's code.
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise TpufitError(
            "bad-augment",
            f"augment cannot be called: {error}.",
            "Give it two arguments, (example, rng): a dict of arrays and a NumPy generator.",
        ) from error
    if not isinstance(result, dict | Mapping):
        raise TpufitError(
            "bad-augment",
            f"augment returned a {type(result).__name__}.",
            'Return a dict of the entries that changed, as in {"x": example["x"][:, ::-1]}.',
        )
    return {
        name: value.decode() if isinstance(value, StoredImage) else np.asarray(value)
        for name, value in {**example, **result}.items()
    }


def put_row(example: Arrays, out: Arrays, row: int, index: int) -> None:
    """Copy the augmented example `index` into a batch that was laid out for example 0."""
    if example.keys() == out.keys():
        for name, array in example.items():
            target = out[name]
            if array.shape != target.shape[1:]:
                break
            if array.dtype != target.dtype and not np.can_cast(
                array.dtype, target.dtype, "same_kind" if target.dtype.kind == "f" else "safe"
            ):
                break
            target[row] = array
        else:
            return
    got = {name: f"{a.dtype}{list(a.shape)}" for name, a in example.items()}
    expected = {name: f"{a.dtype}{list(a.shape[1:])}" for name, a in out.items()}
    raise TpufitError(
        "bad-augment",
        f"After augment, example {index} is {got}, but example 0 was {expected}.",
        "Return the same shapes and dtypes for every example. "
        "For examples of many sizes, start with tpufit.augment.RandomResizedCrop or RandomCrop.",
    )


def read_size(size: int | str | Sequence[int], most_axes: int = 2) -> tuple[int, ...]:
    """Read 224, "224x224" or (224, 224)."""
    parts = size.lower().split("x") if isinstance(size, str) else np.ravel(np.array(size, object))
    texts = [str(part).strip() for part in parts]
    if not 1 <= len(texts) <= most_axes or not all(t.isdecimal() and int(t) for t in texts):
        deep = ", or (depth, height, width)" if most_axes > 2 else ""
        raise bad_argument("size", size, f"Pass a side in pixels or (height, width){deep}.")
    return tuple(map(int, texts * 2 if len(texts) == 1 else texts))


def map_planes(operation: _Operation, array: np.ndarray, axes: int) -> np.ndarray:
    """Apply an OpenCV `operation` to each (H, W) plane, for any dtype and any channels."""
    if axes == 3:
        return np.stack([map_planes(operation, plane, 2) for plane in array])
    if array.dtype not in _OPENCV_DTYPES:
        result = map_planes(operation, array.astype(np.float64), 2)
        return (result.round() if array.dtype.kind in "biu" else result).astype(array.dtype)
    if array.ndim == 3 and array.shape[2] > MOST_CHANNELS:
        groups = np.split(array, range(MOST_CHANNELS, array.shape[2], MOST_CHANNELS), axis=2)
        return np.concatenate([map_planes(operation, group, 2) for group in groups], axis=2)
    result = operation(array)
    # OpenCV drops a channel axis of one.
    return result if result.ndim == array.ndim else result[..., None]


def interpolation(before: tuple[int, ...], after: tuple[int, int]) -> int:
    """Bilinear sampling is several times faster, and skips no pixel until it halves the size."""
    is_steep = before[0] > 2 * after[0] or before[1] > 2 * after[1]
    return cv2.INTER_AREA if is_steep else cv2.INTER_LINEAR


def turn_about_centre(height: int, width: int, degrees: float) -> list[list[float]]:
    """The matrix of `cv2.getRotationMatrix2D`, which gives up the interpreter lock to make it."""
    angle, x, y = degrees * (math.pi / 180), (width - 1) / 2, (height - 1) / 2
    cos, sin = math.cos(angle), math.sin(angle)
    return [[cos, sin, (1 - cos) * x - sin * y], [-sin, cos, sin * x + (1 - cos) * y]]


def tints(cos: float | np.ndarray, sin: float | np.ndarray) -> np.ndarray:
    """For each pair, the matrix that turns and stretches the plane of hues by it, in RGB."""
    turn = np.zeros((*np.shape(cos), 3, 3))
    turn[..., 0, 0] = 1
    turn[..., 1, 1], turn[..., 1, 2], turn[..., 2, 1], turn[..., 2, 2] = cos, -sin, sin, cos
    return _FROM_YIQ @ turn @ _TO_YIQ


def random_box(
    height: int, width: int, scale: tuple[float, float], ratios: tuple[float, float], draw: Draw
) -> Box:
    (smallest, largest), (narrowest, widest) = scale, ratios
    for _ in _CROP_ATTEMPTS:
        area = height * width * (smallest + draw() * (largest - smallest))
        ratio = narrowest * (widest / narrowest) ** draw()
        down, across = draw(), draw()
        rows, columns = round(sqrt(area / ratio)), round(sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = floor(down * (height - rows + 1)), floor(across * (width - columns + 1))
            return _box((top, left, rows, columns))
    rows = max(1, min(height, round(width / narrowest)))
    columns = max(1, min(width, round(height * widest)))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def _draw(rng: np.random.Generator, count: int) -> list[float]:
    """`rng.random(count)` gives up the interpreter lock, and getting it back costs far more."""
    return [rng.random() for _ in range(count)]


def _check_number(name: str, value: Any, most: float) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise bad_argument(name, value, f"Pass a number from 0 to {most:g}.")
    return float(value)


def _check_interval(name: str, value: Any, most: float = math.inf) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (0 < low <= high <= most and math.isfinite(high)):
        bound = f" <= {most:g}" if math.isfinite(most) else ""
        raise bad_argument(name, value, f"Pass (low, high) with 0 < low <= high{bound}.")
    return low, high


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


def _is_mask(key: str) -> bool:
    return role_of(key) != "x"


def _is_color_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] <= MOST_CHANNELS


def _spatial_axes(shape: tuple[int, ...]) -> int:
    """How many leading axes are not channels: 2 for (H, W[, C]) and 3 for (D, H, W[, C]).

    A third axis holds channels if it has at most four entries or is shorter than both others.
    """
    if len(shape) == 3:
        return 2 if _is_color_image(shape) or shape[2] < min(shape[:2]) else 3
    return min(len(shape), 3)


def _map_labels(operation: _Operation, array: np.ndarray, axes: int) -> np.ndarray:
    """Like `map_planes` for a nearest-neighbour `operation`, and exact for every dtype."""
    height, width = array.shape[axes - 2 : axes]
    origins = operation(np.arange(height * width, dtype=np.float64).reshape(height, width))
    flat = array.reshape(*array.shape[: axes - 2], height * width, *array.shape[axes:])
    return flat.take(origins.astype(np.intp), axis=axes - 2)


def _resize(array: np.ndarray, size: tuple[int, int], axes: int) -> np.ndarray:
    method = interpolation(array.shape[axes - 2 : axes], size)
    return map_planes(lambda p: cv2.resize(p, size[::-1], interpolation=method), array, axes)


def _flip(array: np.ndarray, axis: int, axes: int) -> np.ndarray:
    has_channels = array.ndim == axes + 1 and array.shape[-1] <= MOST_CHANNELS
    if axis == axes - 1 and has_channels and array.dtype in _OPENCV_DTYPES:
        # NumPy would copy such a view a pixel at a time, ten times slower.
        return cv2.flip(array.reshape(-1, *array.shape[-2:]), 1).reshape(array.shape)
    return np.flip(array, axis)
