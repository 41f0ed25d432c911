"""Single layers with their gradients on a CPU: tpufit's choice of kernels against XLA's own.

    python benchmarks/cpu_convolutions.py

The two take turns, and each figure is the best of three. The results are compared too.
"""

import offline  # noqa: F401

# isort: split
import contextlib
import time

import jax
import numpy as np
from jax import lax

from tpufit.runtime import cpu_kernels


def convolution(shape, size, filters, stride=1, groups=1, stored="{}IO"):
    axes = "DHW"[: len(shape) - 2]
    layout, strides = (f"N{axes}C", stored.format(axes), f"N{axes}C"), [stride] * len(axes)
    lengths = {"I": shape[-1] // groups, "O": filters}

    def layer(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, layout, groups)

    return layer, shape, [lengths.get(axis, size) for axis in layout[1]]


def max_pool(shape, size):
    window, strides = ((1, *[n] * (len(shape) - 2), 1) for n in (size, 2))
    return lambda x: lax.reduce_window(x, -np.inf, lax.max, window, strides, "SAME"), shape


LAYERS = {
    "3 x 3 on 2 x 2 x 512": convolution((32, 2, 2, 512), 3, 512),
    "The same in PyTorch's order": convolution((32, 2, 2, 512), 3, 512, stored="OI{}"),
    "3 x 3 on 4 x 4 x 256": convolution((32, 4, 4, 256), 3, 256),
    "3 x 3 on 16 x 16 x 64": convolution((32, 16, 16, 64), 3, 64),
    "3 x 3, stride 2, on 4 x 4 x 256": convolution((32, 4, 4, 256), 3, 512, 2),
    "Depthwise 3 x 3 on 16 x 16 x 96": convolution((32, 16, 16, 96), 3, 96, 1, 96),
    "The same, stride 2": convolution((32, 16, 16, 96), 3, 96, 2, 96),
    "Depthwise 7 x 7 on 4 x 4 x 192": convolution((32, 4, 4, 192), 7, 192, 1, 192),
    "8 groups, 3 x 3 on 16 x 16 x 64": convolution((32, 16, 16, 64), 3, 64, 1, 8),
    "3 x 3 x 3 on 16 x 16 x 16 x 16": convolution((8, 16, 16, 16, 16), 3, 16),
    "The same to 32, stride 2": convolution((8, 16, 16, 16, 16), 3, 32, 2),
    "3 x 3 x 3 on 4 x 4 x 4 x 128": convolution((4, 4, 4, 4, 128), 3, 128),
    "Max pool 3 x 3 on 32 x 32 x 64": max_pool((32, 32, 32, 64), 3),
}


def compare(layer, *shapes):
    rng = np.random.default_rng(0)
    arrays = [jax.device_put(rng.standard_normal(shape, "float32")) for shape in shapes]
    programs, results, seconds = [], [None, None], [[], []]
    for kernels in (contextlib.nullcontext, cpu_kernels.stock_kernels):

        def with_gradients(*arrays):
            result, pull_back = jax.vjp(layer, *arrays)
            return result, *pull_back(result)

        with kernels():
            programs.append(jax.jit(with_gradients).lower(*arrays).compile())
    for turn in [0, 1] * 3:
        started = time.perf_counter()
        results[turn] = jax.block_until_ready(programs[turn](*arrays))
        seconds[turn].append(time.perf_counter() - started)
    for ours, stock in zip(*results, strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-4 * np.abs(stock).max())
    return map(min, seconds)


if __name__ == "__main__":
    cpu_kernels.install()
    for name, case in LAYERS.items():
        ours, stock = compare(*case)
        print(
            f"{name:34} {ours * 1e3:6.1f} ms   XLA's {stock * 1e3:7.1f} ms   {stock / ours:5.1f} x"
        )
