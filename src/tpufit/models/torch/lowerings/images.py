"""Convolutions, pools and interpolation in one to three dimensions, all with channels last."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tpufit.models.torch.lowerings.rules import Array, assign, rule

spatial = functools.partial(rule, layout="channels_last")


def _each(values: Any, x: Array) -> list[Any]:
    """One entry for each spatial axis, where a single one stands for all."""
    return list(values) * (x.ndim - 2) if len(values) == 1 else list(values)


def _convolve(x: Array, kernel: Array, bias: Array | None, **options: Any) -> Array:
    axes = "DHW"[5 - x.ndim :]
    layout = (f"N{axes}C", f"OI{axes}", f"N{axes}C")
    result = lax.conv_general_dilated(x, kernel, dimension_numbers=layout, **options)
    return result if bias is None else result + bias


def convolution(
    x: Array, kernel: Array, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    pads = padding.upper() if isinstance(padding, str) else [(p, p) for p in _each(padding, x)]
    return _convolve(
        *(x, kernel, bias),
        window_strides=_each(stride, x),
        padding=pads,
        rhs_dilation=_each(dilation, x),
        feature_group_count=groups,
    )


def transposed_convolution(
    x: Array,
    kernel: Array,
    bias: Any,
    stride: Any,
    padding: Any,
    extra: Any,
    groups: int,
    dilation: Any,
) -> Array:
    sizes = kernel.shape[2:]
    kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
    kernel = jnp.flip(kernel.reshape(-1, *kernel.shape[2:]), tuple(range(2, x.ndim)))
    settings = zip(sizes, _each(dilation, x), _each(padding, x), _each(extra, x), strict=True)
    return _convolve(
        *(x, kernel, bias),
        window_strides=[1] * len(sizes),
        padding=[((k - 1) * d - p, (k - 1) * d - p + e) for k, d, p, e in settings],
        lhs_dilation=_each(stride, x),
        rhs_dilation=_each(dilation, x),
        feature_group_count=groups,
    )


@spatial("convolution", precision="low")
def any_convolution(x: Array, kernel: Array, bias: Any, *settings: Any) -> Array:
    stride, padding, dilation, is_transposed, extra, groups = settings
    if is_transposed:
        return transposed_convolution(x, kernel, bias, stride, padding, extra, groups, dilation)
    return convolution(x, kernel, bias, stride, padding, dilation, groups)


def _windows(
    x: Array, size: Any, stride: Any, padding: Any, dilation: Any, rounds_up: bool
) -> tuple[list[int], list[int], list[tuple[int, int]], list[int]]:
    size, stride, dilation = _each(size, x), _each(stride or size, x), _each(dilation, x)
    pads = []
    for n, k, s, p, d in zip(x.shape[1:-1], size, stride, _each(padding, x), dilation, strict=True):
        overhang = -(n + 2 * p - d * (k - 1) - 1) % s if rounds_up else 0
        # The last window has to start within the input or its first padding.
        if overhang and p + overhang > d * (k - 1):
            overhang = 0
        pads.append((p, p + overhang))
    return [1, *size, 1], [1, *stride, 1], [(0, 0), *pads, (0, 0)], [1, *dilation, 1]


def max_pool(x: Array, *settings: Any) -> Array:
    size, stride, pads, dilation = _windows(x, *settings)
    if max(dilation) == 1:
        return lax.reduce_window(x, -np.inf, lax.max, size, stride, pads)
    return max_pool_with_places(x, *settings)[0]  # JAX has no gradient for dilated windows.


def max_pool_with_places(x: Array, *settings: Any) -> list[Array]:
    """The values, and their positions in the flattened input. The first of equals is taken."""

    def larger(best: list[Array], new: list[Array]) -> list[Array]:
        wins = (new[0] > best[0]) | jnp.isnan(new[0])
        return [jnp.where(wins, *pair) for pair in zip(new, best, strict=True)]

    size, stride, pads, dilation = _windows(x, *settings)
    arrays = [jnp.pad(x, pads, constant_values=-np.inf), jnp.pad(_places_in(x), pads)]
    for axis in reversed(range(1, x.ndim - 1)):
        reach, length = dilation[axis] * (size[axis] - 1), arrays[0].shape[axis]
        shifted = (
            [lax.slice_in_dim(a, start, length - reach + start, stride[axis], axis) for a in arrays]
            for start in range(0, reach + 1, dilation[axis])
        )
        arrays = functools.reduce(larger, shifted)
    return [arrays[0], jnp.moveaxis(arrays[1], -1, 1)]


def _places_in(x: Array) -> Array:
    places = jnp.arange(math.prod(x.shape[1:-1])).reshape(*x.shape[1:-1], 1)
    return jnp.broadcast_to(places, x.shape)


@rule("max_unpool2d", "max_unpool3d")
def max_unpool(x: Array, places: Array, sizes: list[int], *_: Any) -> Array:
    leading = x.shape[: -len(sizes)]
    rows = math.prod(leading)
    empty = jnp.zeros((rows, math.prod(sizes)), x.dtype)
    where = jnp.arange(rows)[:, None], places.reshape(rows, -1)
    return assign(empty, where, x.reshape(rows, -1)).reshape(*leading, *sizes)


def average_pool(
    x: Array,
    size: Any,
    stride: Any,
    padding: Any,
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Array:
    size, stride, pads, _ = _windows(x, size, stride, padding, [1], rounds_up)
    sums = lax.reduce_window(x.astype("float32"), 0.0, lax.add, size, stride, pads)
    counts: Any = 1
    for axis in range(1, x.ndim - 1):
        margin = pads[axis][0] if counts_padding else 0
        starts = jnp.arange(sums.shape[axis]) * stride[axis] - pads[axis][0]
        covered = (starts + size[axis]).clip(max=x.shape[axis] + margin) - starts.clip(-margin)
        counts = counts * covered.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return (sums / (divisor or counts)).astype(x.dtype)


def _adaptive_bounds(length: int, parts: int) -> list[tuple[int, int]]:
    return [(part * length // parts, -(-(part + 1) * length // parts)) for part in range(parts)]


def adaptive_average_pool(x: Array, sizes: list[int]) -> Array:
    if all(size == 1 for size in sizes):
        return x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)

    def weights(axis: int, length: int, size: int) -> np.ndarray:
        matrix = np.zeros((size, length))
        for row, (start, stop) in zip(matrix, _adaptive_bounds(length, size), strict=True):
            row[start:stop] = 1 / (stop - start)
        return matrix

    return _resampled(x, _each(sizes, x), weights)


def adaptive_max_pool(x: Array, sizes: list[int]) -> list[Array]:
    """The values, and their positions in the flattened input. The first of equals is taken."""
    arrays = [x, _places_in(x)]
    for axis, size in reversed(list(enumerate(_each(sizes, x), 1))):
        parts = []
        for start, stop in _adaptive_bounds(x.shape[axis], size):
            cut = [lax.slice_in_dim(array, start, stop, axis=axis) for array in arrays]
            steps = lax.broadcasted_iota("int32", cut[0].shape, axis)
            is_best = steps == cut[0].argmax(axis, keepdims=True)
            parts.append([jnp.where(is_best, array, 0).sum(axis) for array in cut])
        arrays = [jnp.stack(each, axis) for each in zip(*parts, strict=True)]
    return [arrays[0], jnp.moveaxis(arrays[1], -1, 1)]


def _resampled(x: Array, sizes: list[int], weights: Callable[..., np.ndarray]) -> Array:
    """One matrix product an axis, which a TPU does far faster than a gather."""
    for axis, size in enumerate(sizes, 1):
        matrix = weights(axis - 1, x.shape[axis], size)
        if size != x.shape[axis] or not np.array_equal(matrix, np.eye(size)):
            product = jnp.tensordot(x, matrix.astype(x.dtype), (axis, 1), precision="highest")
            x = jnp.moveaxis(product, -1, axis)
    return x


def _target_sizes(x: Array, sizes: Any, factors: Any) -> list[Any]:
    return sizes or [
        n * int(factor) if factor == int(factor) else math.floor(n * factor)
        for n, factor in zip(x.shape[1:-1], factors, strict=True)
    ]


def _nearest(offset: float) -> Callable[..., Array]:
    def resize(x: Array, sizes: Any, factors: Any) -> Array:
        for axis, size in enumerate(_target_sizes(x, sizes, factors), 1):
            length, factor = x.shape[axis], factors and factors[axis - 1]
            if size % length == 0 and factor in (None, size // length):
                x = jnp.repeat(x, size // length, axis)
                continue
            step = np.float32(1 / factor if factor else length / size)
            sources = np.floor((np.arange(size, dtype="float32") + offset) * step).astype(int)
            x = jnp.take(x, sources.clip(max=length - 1), axis)
        return x

    return resize


def _triangle(distance: np.ndarray, antialias: bool) -> np.ndarray:
    return np.maximum(0, 1 - distance)


def _cubic(distance: Any, antialias: bool, numpy: Any = np) -> Any:
    a, d = -0.5 if antialias else -0.75, distance
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return numpy.where(d <= 1, near, numpy.where(d <= 2, far, 0))


def _interpolation(kernel: Callable[..., np.ndarray], antialias: bool) -> Callable[..., Array]:
    def resize(x: Array, sizes: Any, align_corners: bool, factors: Any) -> Array:
        def weights(axis: int, length: int, size: int) -> np.ndarray:
            if align_corners:
                step = (length - 1) / (size - 1) if size > 1 else 0.0
            else:
                step = 1 / factors[axis] if factors else length / size
            centres = np.arange(size) * step
            if antialias or not align_corners:
                centres = centres + (step - 1) / 2
            if antialias:
                matrix = kernel(abs(np.arange(length) - centres[:, None]) / max(step, 1), True)
                return matrix / matrix.sum(1, keepdims=True)
            if size == length and kernel is _triangle:
                return np.eye(size)
            # Taps beyond an edge count as the edge.
            taps = np.arange(-2, length + 2)
            matrix = kernel(abs(taps - centres[:, None]), False)
            return matrix @ (taps.clip(0, length - 1)[:, None] == np.arange(length))

        return _resampled(x, _target_sizes(x, sizes, factors), weights)

    return resize


@spatial("grid_sampler", precision="full")
def grid_sample(x: Array, grid: Array, mode: int, edges: int, align_corners: bool) -> Array:
    """`mode` counts linear, nearest and cubic, and `edges` zeros, border and reflection."""

    def within(place: Array, length: int) -> Array:
        if edges == 2 and length > 1:
            low, span = (0, length - 1) if align_corners else (-0.5, length)
            place = low + span - abs((place - low) % (2 * span) - span)
        return (
            jnp.where(place <= 0, 0, jnp.where(place >= length - 1, length - 1, place))
            if edges
            else place
        )

    def taps(place: Array, length: int) -> list[tuple[Array, Any]]:
        place = (place + 1) / 2 * (length - 1) if align_corners else ((place + 1) * length - 1) / 2
        place = place if mode == 2 else within(place, length)
        start = jnp.floor(place)
        part = place - start
        if mode == 2:
            distances = (1 + part, part, 1 - part, 2 - part)
            return [
                (within(start + n, length), _cubic(d, False, jnp))
                for n, d in enumerate(distances, -1)
            ]
        return [(jnp.round(place), 1)] if mode else [(start, 1 - part), (start + 1, part)]

    lengths, result = x.shape[1:-1], jnp.zeros(())
    rows = jnp.arange(x.shape[0]).reshape(-1, *[1] * len(lengths))
    for corner in itertools.product(*map(taps, jnp.unstack(grid, axis=-1)[::-1], lengths)):
        weight, index = jnp.ones(()), [rows]
        for (place, share), length in zip(corner, lengths, strict=True):
            weight = weight * jnp.where((place >= 0) & (place < length), share, 0)
            index.append(place.clip(0, length - 1).astype("int32"))
        result = result + weight[..., None] * x[tuple(index)]
    return result


for _count, _linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    _for_count = functools.partial(spatial, spatial=_count)
    _d = f"{_count}d"
    _for_count(f"conv{_d}", f"conv{_d}.padding", precision="low")(convolution)
    _transposed = f"conv_transpose{_d}" + ".input" * (_count > 1)
    _for_count(_transposed, precision="low")(transposed_convolution)
    _for_count(f"max_pool{_d}")(max_pool)
    _for_count(f"max_pool{_d}_with_indices")(max_pool_with_places)
    _for_count(f"avg_pool{_d}")(average_pool)
    _for_count(f"adaptive_avg_pool{_d}")(adaptive_average_pool)
    _for_count(f"adaptive_max_pool{_d}")(adaptive_max_pool)
    spatial(f"upsample_nearest{_d}.vec")(_nearest(0.0))
    spatial(f"_upsample_nearest_exact{_d}.vec")(_nearest(0.5))
    spatial(f"upsample_{_linear}{_d}.vec")(_interpolation(_triangle, False))
spatial("upsample_bicubic2d.vec")(_interpolation(_cubic, False))
spatial("_upsample_bilinear2d_aa.vec")(_interpolation(_triangle, True))
spatial("_upsample_bicubic2d_aa.vec")(_interpolation(_cubic, True))
