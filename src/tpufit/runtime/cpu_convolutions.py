"""Convolutions and max pools that XLA runs slowly on a CPU, in terms of what it runs well.

XLA is quick at a dense convolution in one or two dimensions whose kernel fits its input. A gradient
is a convolution too: that of the input has holes between its inputs where there was a stride, and
that of the kernel has a kernel as large as the output and an output as small as the kernel.

Deep in a network the kernel outweighs the feature maps, and XLA's time goes on copying it into the
order that its convolution wants. There, a matrix product reads and writes it as it is stored.

Each rewrite takes one step towards the quick kind, and what it leaves is rewritten in its turn.
Arrays are channels-last: inputs are (N, ..., C), and kernels (..., I, O).
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.export
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Below this many multiplications or comparisons, the longer compile costs more than steps gain.
_LEAST_WORK = 1 << 20
# Each shifted copy is an operation to compile.
_MOST_COPIES = 81
# With this many channels and few taps, a matrix product for each tap is worth its call.
_WIDE, _MOST_PRODUCTS = 64, 9
# Patches are worth making up to this many times the size of the kernel.
_PATCHES_A_KERNEL = 2
# A few copies of a feature map of up to this many numbers stay in the processor's cache.
_CACHED = 1 << 19
# Stands for the batch size that a bundle leaves open.
_USUAL_ROWS = 32


class _Axis(NamedTuple):
    """Output `o` and tap `t` meet at the input `(o * stride + t * gap - before) / spread`."""

    inputs: int
    taps: int
    outputs: int
    stride: int
    gap: int
    before: int
    spread: int = 1

    @property
    def after(self) -> int:
        reach = (self.outputs - 1) * self.stride + (self.taps - 1) * self.gap
        return reach - self.before - (self.inputs - 1) * self.spread

    def live_taps(self) -> list[int]:
        """Those that see more than padding, or else the first."""
        places = np.arange(self.outputs) * self.stride - self.before
        seen = (places + tap * self.gap for tap in range(self.taps))
        last = (self.inputs - 1) * self.spread
        return [tap for tap, at in enumerate(seen) if ((at >= 0) & (at <= last)).any()] or [0]

    def meetings(self, tap: int) -> list[tuple[int, int]]:
        """The inputs that `tap` sees, each with its output. Both are evenly spaced."""
        places = (o * self.stride + tap * self.gap - self.before for o in range(self.outputs))
        return [
            (place // self.spread, output)
            for output, place in enumerate(places)
            if place % self.spread == 0 and 0 <= place // self.spread < self.inputs
        ]

    def swapped(self) -> "_Axis":
        """With taps and outputs in each other's place, which meet at the same inputs."""
        return self._replace(taps=self.outputs, outputs=self.taps, stride=self.gap, gap=self.stride)


_Axes = Sequence[_Axis]
_Rewrite = Callable[[Array, Array, _Axes, int], Array]


def quicker_convolution(lhs: Any, rhs: Any, out: Any, **settings: Any) -> Callable[..., Any] | None:
    """What computes `conv_general_dilated` for these abstract values sooner, if anything does."""
    (batch, channels, *space), (made, taken, *taps), places = settings["dimension_numbers"]
    if not space or 0 in lhs.shape:
        return None
    if not _are_known(lhs.shape[channels], *rhs.shape, *(lhs.shape[axis] for axis in space)):
        return None
    axes = [
        _Axis(*map(int, sizes))
        for sizes in zip(
            [lhs.shape[axis] for axis in space],
            [rhs.shape[axis] for axis in taps],
            [out.shape[axis] for axis in places[2:]],
            settings["window_strides"],
            settings["rhs_dilation"],
            [before for before, _ in settings["padding"]],
            settings["lhs_dilation"],
            strict=True,
        )
    ]
    rows = out.shape[places[0]] if _are_known(out.shape[places[0]]) else _USUAL_ROWS
    if rows * math.prod(a.outputs for a in axes) * rhs.size < _LEAST_WORK:
        return None
    groups, widths = settings["feature_group_count"], (rhs.shape[taken], rhs.shape[made])
    # There, JAX has the layer's rows and channels in each other's place.
    is_kernel_gradient = batch > channels
    rewrite: Callable[..., Array] | None = None
    if settings["batch_group_count"] > 1:
        groups, is_short = settings["batch_group_count"], _are_few(a.outputs for a in axes)
        rewrite = _grouped_kernel_gradient if is_short and _are_known(lhs.shape[batch]) else None
    else:
        if groups == 1 and is_kernel_gradient:
            rewrite = _kernel_gradient_product_for(axes, rows, *widths, places[2] > places[0])
        elif groups == 1:
            rewrite = _product_for(axes, rows, *widths, taps[0] > taken, made < taken)
        rewrite = rewrite or _rewrite_for(axes, groups, *widths)
    if rewrite is None:
        return None
    if rewrite is _by_slices and is_kernel_gradient and _are_few([axes[0].outputs]):
        rewrite = _kernel_gradient_by_slices

    def convolve(x: Array, kernel: Array) -> Array:
        x = x.transpose(batch, *space, channels).astype("float32")
        result = rewrite(x, kernel.transpose(*taps, taken, made).astype("float32"), axes, groups)
        order = np.argsort([places[0], *places[2:], places[1]])
        return result.astype(out.dtype).transpose(*order)

    return convolve


def sound_convolution(lhs: Any, rhs: Any, out: Any, **settings: Any) -> Callable[..., Any] | None:
    """XLA reads past the input if an axis is cropped at its start and padded at its end.

    That is openxla/xla#48713. Gradients and the rewrites here can both ask for it.
    """
    space, padding = settings["dimension_numbers"].lhs_spec[2:], list(settings["padding"])
    crops = {}
    for place, (axis, (before, after)) in enumerate(zip(space, padding, strict=True)):
        is_plain = settings["lhs_dilation"][place] == 1
        if is_plain and _are_known(lhs.shape[axis], before, after) and before < 0 < after:
            crops[axis] = min(-before, lhs.shape[axis])
            padding[place] = (0, after + before + crops[axis])

    def convolve(x: Array, kernel: Array) -> Array:
        for axis, crop in crops.items():
            x = lax.slice_in_dim(x, crop, None, axis=axis)
        return lax.conv_general_dilated_p.bind(x, kernel, **settings | {"padding": tuple(padding)})

    return convolve if crops else None


def _product_for(
    axes: _Axes, rows: int, taken: int, made: int, taps_last: bool, is_transposed: bool
) -> _Rewrite | None:
    """The kernel is stored with its taps first or last, and as (O, I) if it `is_transposed`."""
    taps, rewrite = math.prod(a.taps for a in axes), None
    if taps == 1 or taps > _MOST_COPIES:
        return None
    if is_transposed == taps_last:
        positions = rows * math.prod(a.outputs for a in axes)
        if positions <= _PATCHES_A_KERNEL * made and all(a.spread == 1 for a in axes):
            rewrite = _from_patches
    else:
        positions = rows * math.prod(a.inputs for a in axes)
        if positions <= _PATCHES_A_KERNEL * taken and all(a.stride == 1 for a in axes):
            rewrite = _into_patches
    if any(len(a.live_taps()) < a.taps for a in axes):
        rewrite = None
    # A tap of a kernel that has them last is spread over all of it.
    if _suits_taps(axes, taken, made) and not (taps_last and rewrite):
        return functools.partial(_by_taps, is_transposed=is_transposed)
    return rewrite and functools.partial(rewrite, taps_last=taps_last)


def _suits_taps(axes: _Axes, *widths: int) -> bool:
    is_cramped = any(a.taps > a.inputs for a in axes)
    return is_cramped and min(widths) >= _WIDE and math.prod(a.taps for a in axes) <= _MOST_PRODUCTS


def _kernel_gradient_product_for(
    axes: _Axes, taken: int, rows: int, made: int, taps_last: bool
) -> _Rewrite | None:
    """The sizes are the layer's own, and `taps_last` is how it stores its kernel."""
    layer = [a.swapped() for a in axes]
    taps, positions = math.prod(a.taps for a in layer), rows * math.prod(a.outputs for a in layer)
    if taps == 1 or taps > _MOST_COPIES or any(a.spread > 1 for a in layer):
        return None
    if _suits_taps(layer, taken, made) and not taps_last:
        return _kernel_gradient_by_taps
    is_plain = all(a.stride == a.gap == 1 for a in layer)
    from_patches = functools.partial(_kernel_gradient_from_patches, taps_last=taps_last)
    if positions <= _PATCHES_A_KERNEL * made:
        # XLA makes the input's patches in the forward pass, and keeps them until they are needed.
        from_both = functools.partial(_kernel_gradient_from_both, split=len(layer))
        return from_both if is_plain and not taps_last else from_patches
    if taken < _WIDE or taps > _MOST_PRODUCTS or positions * max(taken, made) > _CACHED:
        return None
    if is_plain:
        return functools.partial(_kernel_gradient_from_both, split=1)
    return from_patches if max(a.stride for a in layer) > 1 else None


def _rewrite_for(axes: _Axes, groups: int, taken: int, made: int) -> _Rewrite | None:
    is_depthwise = taken == 1 and made == groups > 1 and _are_few(a.taps for a in axes)
    is_cramped = any(a.taps > a.inputs for a in axes)
    is_volume = len(axes) == 3 and min(axes[0].taps, axes[0].outputs) <= _MOST_COPIES
    if not (is_depthwise or is_cramped or is_volume):
        return None
    if any(a.spread > 1 for a in axes):
        return _by_phases if all(a.stride == a.gap == 1 for a in axes) else _with_holes_filled
    if is_depthwise:
        return _depthwise
    return _by_slices if is_volume else _with_room


def _are_known(*sizes: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


def _are_few(sizes: Any) -> bool:
    return math.prod(sizes) <= _MOST_COPIES


def _convolve(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    space = range(1, x.ndim - 1)
    layout = (0, x.ndim - 1, *space)
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=[a.stride for a in axes],
        padding=[(a.before, a.after) for a in axes],
        rhs_dilation=[a.gap for a in axes],
        dimension_numbers=lax.ConvDimensionNumbers(
            layout, (x.ndim - 1, x.ndim - 2, *range(len(axes))), layout
        ),
        feature_group_count=groups,
    )


def _padded(x: Array, axes: _Axes, fill: float = 0) -> tuple[Array, _Axes]:
    """With its padding and holes written out. `axes` may be only the first few."""
    pads = [(0, 0, 0), *((a.before, a.after, a.spread - 1) for a in axes)]
    x = lax.pad(x, np.array(fill, x.dtype), pads + [(0, 0, 0)] * (x.ndim - len(pads)))
    sizes = zip(axes, x.shape[1:], strict=False)
    return x, [a._replace(inputs=size, before=0, spread=1) for a, size in sizes]


def _shifted(x: Array, axes: _Axes, fill: float = 0, *, every: bool = False) -> dict[Any, Array]:
    """The inputs that each tap sees, for the live taps or `every` one."""
    taps = [range(a.taps) if every else a.live_taps() for a in axes]
    # Without the barrier, XLA would pad anew for each tap, one number at a time.
    x = lax.optimization_barrier(_padded(x, axes, fill)[0])

    def seen_by(tap: Sequence[int]) -> Array:
        starts, stops, strides = [0] * x.ndim, list(x.shape), [1] * x.ndim
        for axis, (a, t) in enumerate(zip(axes, tap, strict=True), 1):
            starts[axis], strides[axis] = t * a.gap, a.stride
            stops[axis] = t * a.gap + (a.outputs - 1) * a.stride + 1
        return lax.slice(x, starts, stops, strides)

    return {tap: seen_by(tap) for tap in itertools.product(*taps)}


def _with_holes_filled(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    x, axes = _padded(x, axes)
    # Without the barrier, XLA would fold the padding back into the convolution.
    return _convolve(lax.optimization_barrier(x), kernel, axes, groups)


def _with_room(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    """Given a kernel larger than its input, XLA swaps the two, and then has only a plain loop."""
    live = [a.live_taps() for a in axes]
    kernel = kernel[tuple(slice(taps[0], taps[-1] + 1) for taps in live)]
    axes = [
        a._replace(taps=size, before=a.before - taps[0] * a.gap)
        for a, taps, size in zip(axes, live, kernel.shape, strict=False)
    ]
    return _with_holes_filled(x, kernel, axes, groups)


def _met(x: Array, places: Sequence[Sequence[int]]) -> Array:
    """`x` at the evenly spaced `places` of each spatial axis."""
    for axis, own in enumerate(places, 1):
        x = lax.slice_in_dim(x, own[0], own[-1] + 1, _spacing(own), axis)
    return x


def _spacing(places: Sequence[int]) -> int:
    return places[1] - places[0] if places[1:] else 1


def _meetings(axes: _Axes) -> dict[Any, Any]:
    """For each tap that sees any input, the inputs and the outputs along each axis."""
    found = {}
    for tap in np.ndindex(*(a.taps for a in axes)):
        pairs = [a.meetings(t) for a, t in zip(axes, tap, strict=True)]
        if all(pairs):
            found[tap] = [[[pair[side] for pair in own] for own in pairs] for side in (0, 1)]
    return found


def _by_taps(x: Array, kernel: Array, axes: _Axes, groups: int, is_transposed: bool) -> Array:
    """This multiplies no padding, and reads the kernel in the order in which it is stored."""
    stored = kernel.swapaxes(-1, -2) if is_transposed else kernel
    total = jnp.zeros((x.shape[0], *(a.outputs for a in axes), kernel.shape[-1]))
    for tap, (inputs, outputs) in _meetings(axes).items():
        term = jnp.tensordot(_met(x, inputs), stored[tap], (-1, int(is_transposed)))
        pads = [
            (own[0], a.outputs - 1 - own[-1], _spacing(own) - 1)
            for a, own in zip(axes, outputs, strict=True)
        ]
        total += lax.pad(term, np.float32(0), [(0, 0, 0), *pads, (0, 0, 0)])
    return total


def _of_layer(x: Array, kernel: Array, axes: _Axes) -> tuple[Array, Array, _Axes]:
    """From the operands of a kernel's gradient, the layer's input, output's gradient and axes."""
    return x.swapaxes(0, -1), jnp.moveaxis(kernel, -2, 0), [a.swapped() for a in axes]


def _over_positions(left: Array, right: Array) -> Array:
    """The product of two feature maps, as (channels of `left`, channels of `right`)."""
    return jnp.tensordot(left, right, [[*range(left.ndim - 1)]] * 2)


def _kernel_gradient_by_taps(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    x, gradient, axes = _of_layer(x, kernel, axes)
    taps, nothing = [a.taps for a in axes], jnp.zeros((x.shape[-1], gradient.shape[-1]))
    products = {
        tap: _over_positions(_met(x, inputs), _met(gradient, outputs))
        for tap, (inputs, outputs) in _meetings(axes).items()
    }
    result = jnp.stack([products.get(tap, nothing) for tap in np.ndindex(*taps)])
    return jnp.moveaxis(result.reshape(*taps, *nothing.shape), -2, 0)


def _patches(x: Array, axes: _Axes, taps_last: bool = False) -> Array:
    """For each output, all that it sees, in the order of the stored kernel."""
    patches = jnp.stack([*_shifted(x, axes, every=True).values()], -2)
    # To stack along the last axis would copy one number at a time.
    return lax.collapse(patches.swapaxes(-1, -2) if taps_last else patches, -2)


def _from_patches(x: Array, kernel: Array, axes: _Axes, groups: int, taps_last: bool) -> Array:
    """For a kernel that is stored as (taps..., I, O) or (O, I, taps...)."""
    patches = _patches(x, axes, taps_last)
    if taps_last:
        return jnp.inner(patches, lax.collapse(jnp.moveaxis(kernel, (-1, -2), (0, 1)), 1))
    return jnp.dot(patches, lax.collapse(kernel, 0, -1))


def _into_patches(x: Array, kernel: Array, axes: _Axes, groups: int, taps_last: bool) -> Array:
    """For (taps..., O, I) or (I, O, taps...): each input adds a patch to the output.

    Such a kernel was flipped for an input's gradient. XLA drops that flip together with ours.
    """
    made, rank = kernel.shape[-1], len(axes)
    if taps_last:
        stored = jnp.flip(jnp.moveaxis(kernel, (-2, -1), (0, 1)), range(2, rank + 2))
        patches = jnp.dot(x, lax.collapse(stored, 1)).reshape(*x.shape[:-1], made, -1)
    else:
        stored = jnp.flip(kernel.swapaxes(-1, -2), range(rank))
        patches = jnp.inner(x, lax.collapse(stored, 0, -1)).reshape(*x.shape[:-1], -1, made)
    terms = jnp.unstack(patches, axis=-1 if taps_last else -2)
    total = jnp.zeros(())
    for tap, term in zip(np.ndindex(kernel.shape[:rank]), reversed(terms), strict=True):
        pads = [
            (a.before - t * a.gap, a.after - (a.taps - 1 - t) * a.gap, a.spread - 1)
            for a, t in zip(axes, tap, strict=True)
        ]
        total += lax.pad(term, np.float32(0), [(0, 0, 0), *pads, (0, 0, 0)])
    return total


def _kernel_gradient_from_patches(
    x: Array, kernel: Array, axes: _Axes, groups: int, taps_last: bool
) -> Array:
    x, gradient, axes = _of_layer(x, kernel, axes)
    patches, taps, made = _patches(x, axes, taps_last), [a.taps for a in axes], kernel.shape[-1]
    if taps_last:
        return jnp.moveaxis(_over_positions(gradient, patches).reshape(made, -1, *taps), 0, -1)
    return jnp.moveaxis(_over_positions(patches, gradient).reshape(*taps, -1, made), -2, 0)


def _kernel_gradient_from_both(
    x: Array, kernel: Array, axes: _Axes, groups: int, split: int
) -> Array:
    """With no strides, to shift the input one way is to shift the gradient the other.

    The first `split` axes make patches of the gradient, and the others of the input. A 3 x 3
    kernel then takes three copies of each, and not nine of one.
    """
    x, gradient, axes = _of_layer(x, kernel, axes)
    back = [_Axis(a.outputs, a.taps, a.inputs, 1, 1, a.taps - 1 - a.before) for a in axes[:split]]
    forth = [*(_Axis(a.inputs, 1, a.inputs, 1, 1, 0) for a in axes[:split]), *axes[split:]]
    result = _over_positions(_patches(x, forth), _patches(gradient, back))
    first, rest = [a.taps for a in axes[:split]], [a.taps for a in axes[split:]]
    result = jnp.flip(result.reshape(math.prod(rest), x.shape[-1], math.prod(first), -1), 2)
    return result.transpose(1, 2, 0, 3).reshape(x.shape[-1], *first, *rest, -1)


def _depthwise(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    terms = (copy * kernel[tap][0] for tap, copy in _shifted(x, axes).items())
    return functools.reduce(lax.add, terms)


def _by_slices(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    """A volume as a batch of pictures, whose channels are those of the slices under the kernel."""
    if not _are_few([axes[0].taps]):
        return _kernel_gradient_by_slices(x, kernel, axes, groups)
    seen = _shifted(x, axes[:1])
    x = jnp.stack([copy.reshape(*copy.shape[:-1], groups, -1) for copy in seen.values()], -2)
    return _as_pictures(x, jnp.stack([kernel[tap] for tap in seen], 2), axes, groups)


def _kernel_gradient_by_slices(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    """Here the channels are the layer's rows. They stay in front, so shards of them stay whole."""
    copies = _shifted(x, [axes[0].swapped()], every=True).values()
    x = jnp.stack([jnp.moveaxis(copy, 1, -1) for copy in copies], 1)
    return _as_pictures(x, jnp.moveaxis(kernel, 0, -2), axes, groups)


def _as_pictures(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    """For `x` of (N, D, H, W, channels...) and a `kernel` of (H, W, channels..., O)."""
    rows, depth = x.shape[:2]
    x = x.reshape(rows * depth, *x.shape[2:4], math.prod(x.shape[4:]))
    result = _convolve(x, kernel.reshape(*kernel.shape[:2], -1, kernel.shape[-1]), axes[1:], groups)
    return result.reshape(rows, depth, *result.shape[1:])


def _grouped_kernel_gradient(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    x, gradient, layer = _of_layer(x, kernel, axes)
    copies = _shifted(x, layer, every=True).values()
    if x.shape[-1] == gradient.shape[-1] == groups:
        sums = [(copy * gradient).sum(range(x.ndim - 1)) for copy in copies]
        return jnp.stack(sums).reshape(1, *(a.outputs for a in axes), groups)
    positions = math.prod(gradient.shape[:-1])
    patches = jnp.stack([copy.reshape(positions, groups, -1) for copy in copies], -2)
    result = jnp.einsum("pgti,pgo->itgo", patches, gradient.reshape(positions, groups, -1))
    return result.reshape(len(result), *(a.outputs for a in axes), -1)


def _in_phases(kernel: Any, axes: _Axes, fill: int = 0) -> tuple[Array, _Axes]:
    """Outputs that lie `spread` apart meet inputs at the same taps, and holes at all the others.

    Return the kernel as (taps..., phases..., I, O), and the axes of one phase, with no holes.
    """
    pads, sizes, phased, rank = [], [], [], len(axes)
    for a in axes:
        before, lead = a.before // a.spread, a.spread - 1 - a.before % a.spread
        taps = -(-(lead + a.taps) // a.spread)
        pads.append((lead, taps * a.spread - lead - a.taps))
        sizes += [taps, a.spread]
        phased.append(_Axis(a.inputs, taps, -(-a.outputs // a.spread), 1, 1, before))
    rest = kernel.shape[rank:]
    kernel = jnp.pad(kernel, pads + [(0, 0)] * len(rest), constant_values=fill)
    phases = tuple(range(1, 2 * rank, 2))
    kernel = jnp.flip(kernel.reshape(*sizes, *rest), phases)
    return jnp.moveaxis(kernel, phases, range(rank, 2 * rank)), phased


def _beside_phases(x: Array) -> Array:
    """(N, H, W, C) as (N, H, 1, W, 1, C)."""
    return jnp.expand_dims(x, range(2, 2 * x.ndim - 3, 2))


def _as_phases(x: Array) -> Array:
    """(phases..., C) in the shape that `_beside_phases` leaves room for."""
    return jnp.expand_dims(x, [0, *range(1, 2 * x.ndim - 2, 2)])


def _interleaved(x: Array, axes: _Axes) -> Array:
    """(N, H, phases, W, phases, C) as the whole output."""
    sizes = map(math.prod, zip(x.shape[1:-1:2], x.shape[2:-1:2], strict=True))
    x = x.reshape(x.shape[0], *sizes, x.shape[-1])
    return lax.slice(x, [0] * x.ndim, [x.shape[0], *(a.outputs for a in axes), x.shape[-1]])


def _by_phases(x: Array, kernel: Array, axes: _Axes, groups: int) -> Array:
    """A transposed convolution, or the input's gradient under a stride."""
    (kernel, phased), rank = _in_phases(kernel, axes), len(axes)
    taken, made = kernel.shape[-2:]
    if taken == 1 and made == groups and _are_few(a.taps for a in phased):
        seen = _shifted(x, phased).items()
        terms = (_beside_phases(copy) * _as_phases(kernel[tap][..., 0, :]) for tap, copy in seen)
        return _interleaved(functools.reduce(lax.add, terms), axes)
    taps, phases = kernel.shape[:rank], kernel.shape[rank:-2]
    kernel = kernel.reshape(*taps, -1, taken, groups, made // groups)
    result = _convolve(x, jnp.moveaxis(kernel, rank, -2).reshape(*taps, taken, -1), phased, groups)
    result = result.reshape(*result.shape[:-1], groups, *phases, made // groups)
    result = jnp.moveaxis(result, range(rank + 2, 2 * rank + 2), range(2, 2 * rank + 1, 2))
    return _interleaved(result.reshape(*result.shape[:-2], made), axes)


def quicker_max_pool(operand: Any, out: Any, **settings: Any) -> Callable[..., Any] | None:
    """The same for `reduce_window_max`, which XLA computes one number at a time."""
    if {*settings["base_dilation"], *settings["window_dilation"]} != {1}:
        return None
    return _pooling(_max_pool, operand, out, settings)


def quicker_pool_gradient(
    source: Any, operand: Any, out: Any, **settings: Any
) -> Callable[..., Any] | None:
    """And for its gradient, `select_and_scatter_add`."""
    if settings["select_prim"] is not lax.ge_p:
        return None
    return _pooling(_max_pool_gradient, operand, source, settings)


def _pooling(
    rewrite: Callable[..., Array], operand: Any, pooled: Any, settings: dict[str, Any]
) -> Callable[..., Any] | None:
    if not _are_known(*operand.shape):
        return None
    windows = [settings[name] for name in ("window_dimensions", "window_strides", "padding")]
    axes = [
        _Axis(inputs, taps, outputs, stride, 1, int(before))
        for inputs, outputs, taps, stride, (before, _) in zip(
            operand.shape, pooled.shape, *windows, strict=True
        )
    ]
    taps = math.prod(a.taps for a in axes)
    if taps > _MOST_COPIES or taps * pooled.size < _LEAST_WORK:
        return None

    def is_untouched(a: _Axis) -> bool:
        return a == _Axis(a.inputs, 1, a.inputs, 1, 1, 0)

    has_rows, has_channels = is_untouched(axes[0]), is_untouched(axes[-1])
    if not has_rows or all(map(is_untouched, axes)):
        return None

    def pool(*arrays: Array) -> Array:
        if has_channels:
            return rewrite(*arrays, axes[1:-1])
        return rewrite(*(array[..., None] for array in arrays), axes[1:])[..., 0]

    return pool


def _max_pool(x: Array, axes: _Axes) -> Array:
    return functools.reduce(lax.max, _shifted(x, axes, -np.inf).values())


def _max_pool_gradient(source: Array, x: Array, axes: _Axes) -> Array:
    """Each window hands its gradient to the first of its largest inputs."""
    best, *others = _shifted(x, axes, -np.inf, every=True).values()
    winner = jnp.zeros(best.shape, "int32")
    for number, copy in enumerate(others, 1):
        stays = best >= copy
        best, winner = jnp.where(stays, best, copy), jnp.where(stays, winner, number)
    # The way back is a transposed convolution, whose kernel says which tap each place is.
    back = [_Axis(a.outputs, a.taps, a.inputs, 1, 1, a.taps - 1 - a.before, a.stride) for a in axes]
    numbers = np.arange(len(others) + 1, dtype="int32")[::-1].reshape(*(a.taps for a in axes), 1)
    kernel, phased = _in_phases(numbers, back, -1)
    winners = _shifted(winner, phased)
    terms = (
        jnp.where(_beside_phases(winners[tap]) == _as_phases(kernel[tap]), _beside_phases(copy), 0)
        for tap, copy in _shifted(source, phased).items()
    )
    return _interleaved(functools.reduce(lax.add, terms), back)
