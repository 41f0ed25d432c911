import math
import re

import jax
import jax.export
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpufit.runtime import cpu_convolutions, cpu_kernels
from tpufit.runtime.workarounds import low_effort

cpu_kernels.install()
RNG = np.random.default_rng(0)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(cpu_convolutions, "_LEAST_WORK", 1)


def convolution(strides, pads, groups=1, stored="{}IO", **options):
    axes = "DHW"[: len(strides)]
    layout = (f"N{axes}C", stored.format(axes), f"N{axes}C")
    return lambda x, kernel: lax.conv_general_dilated(
        x, kernel, strides, pads, dimension_numbers=layout, feature_group_count=groups, **options
    )


def with_gradients(function):
    def all_three(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, *pull_back(result + 1)

    return jax.jit(all_three)


def assert_rewritten_and_equal(function, *arrays):
    ours = with_gradients(function).lower(*arrays)
    with cpu_kernels.stock_kernels():
        stock = with_gradients(function).lower(*arrays)
    assert ours.as_text() != stock.as_text()
    found, expected = (each.compile(low_effort())(*arrays) for each in (ours, stock))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def whole_numbers(*shape):
    """Their sums are exact in any order, and a pool's windows have ties."""
    return RNG.integers(-2, 3, shape).astype("float32")


CASES = {
    "cramped": ((2, 2, 1, 3), (3, 3, 3, 4), convolution((1, 1), "SAME")),
    "cramped and strided": ((2, 4, 3, 3), (3, 3, 3, 2), convolution((2, 2), "SAME")),
    "cramped and wide": ((2, 2, 4, 64), (3, 3, 64, 65), convolution((1, 2), "SAME")),
    "heavy kernel": ((2, 4, 3, 2), (3, 2, 2, 6), convolution((2, 1), [(1, 2), (0, 0)])),
    "heavy kernel of PyTorch's": (
        (2, 5, 2, 3),
        (8, 3, 2, 2),
        convolution((2, 1), [(2, -1), (1, 0)], stored="OI{}", rhs_dilation=(2, 1)),
    ),
    "wide": ((1, 4, 3, 64), (3, 2, 64, 2), convolution((1, 1), [(2, 0), (0, 1)])),
    "depthwise": ((2, 5, 4, 3), (3, 2, 1, 3), convolution((2, 1), [(1, 2), (0, 1)], 3)),
    "dilated": ((2, 9, 3), (3, 1, 3), convolution((2,), [(3, -1)], 3, rhs_dilation=(2,))),
    "grouped": ((2, 7, 4), (3, 2, 6), convolution((2,), "SAME", 2)),
    "volume": ((2, 5, 4, 3, 2), (3, 2, 1, 2, 3), convolution((2, 2, 1), "SAME")),
    "grouped, transposed volume": (
        (2, 3, 2, 2, 4),
        (2, 1, 2, 2, 6),
        convolution((1, 1, 1), [(1, 2), (0, 0), (2, 1)], 2, lhs_dilation=(2, 1, 3)),
    ),
    "channels first": ((2, 3, 2), (4, 3, 5), lambda x, kernel: lax.conv(x, kernel, (1,), "SAME")),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_the_convolution(name, at_any_size):
    x, kernel, function = CASES[name]
    assert_rewritten_and_equal(function, whole_numbers(*x), whole_numbers(*kernel))


@pytest.mark.parametrize(
    ("size", "strides", "padding", "dtype"),
    [
        ((1, 3, 3, 1), (1, 2, 2, 1), "SAME", "float32"),
        ((1, 1, 2, 2), (1, 1, 2, 3), "VALID", "bfloat16"),
    ],
)
def test_a_pool_gives_its_gradient_to_the_first_of_equals(
    size, strides, padding, dtype, at_any_size
):
    x = whole_numbers(2, 6, 7, 6).astype(dtype)
    assert_rewritten_and_equal(
        lambda x: lax.reduce_window(x, -np.inf, lax.max, size, strides, padding), x
    )


@pytest.mark.parametrize(("stored", "shape"), [("{}IO", (3, 3, 16, 32)), ("OI{}", (32, 16, 3, 3))])
def test_a_heavy_kernel_and_its_gradient_are_never_rearranged(stored, shape, at_any_size):
    layer = with_gradients(convolution((2, 1), "SAME", stored=stored))
    lowered = layer.lower(whole_numbers(2, 3, 3, 16), whole_numbers(*shape))
    found = re.findall(r"= f32\[([\d,]+)\]\S* ([\w-]+)\(", lowered.compile(low_effort()).as_text())
    made = {kind for sizes, kind in found if math.prod(map(int, sizes.split(","))) == 9 * 16 * 32}
    assert "dot" in made and not made & {"convolution", "copy", "reverse", "transpose"}


def test_shards_of_a_batch_are_never_gathered(at_any_size):
    by_row = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    for name in ("volume", "depthwise", "wide"):
        x, kernel, function = CASES[name]
        x = jax.ShapeDtypeStruct((len(jax.devices()), *x[1:]), "float32", sharding=by_row)
        compiled = with_gradients(function).lower(x, whole_numbers(*kernel)).compile(low_effort())
        assert "all-reduce" in compiled.as_text()
        assert not any(kind in compiled.as_text() for kind in ("all-gather", "all-to-all"))


def test_other_platforms_and_small_or_quick_convolutions_are_left_alone():
    def is_rewritten(x, kernel, platform):
        def text():
            shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in (x, kernel))
            traced = with_gradients(convolution((1, 1), "SAME")).trace(*shapes)
            return traced.lower(lowering_platforms=(platform,)).as_text()

        with cpu_kernels.stock_kernels():
            stock = text()
        return text() != stock

    cramped = (32, 2, 2, 512), (3, 3, 512, 512)
    assert is_rewritten(*cramped, "cpu")
    assert not is_rewritten(*cramped, "tpu") and not is_rewritten(*cramped, "cuda")
    assert not is_rewritten((2, 2, 2, 8), (3, 3, 8, 8), "cpu")
    assert not is_rewritten((32, 56, 56, 64), (3, 3, 64, 64), "cpu")


def test_a_convolution_along_no_axis_is_a_product(at_any_size):
    x, kernel = whole_numbers(2, 3), whole_numbers(4, 3)
    np.testing.assert_array_equal(lax.conv(x, kernel, (), "VALID"), x @ kernel.T)


@pytest.mark.parametrize(
    "name", ["cramped", "cramped and wide", "depthwise", "grouped, transposed volume"]
)
def test_a_program_for_every_platform_still_takes_any_batch(name, at_any_size):
    x, kernel, function = CASES[name]
    arrays = whole_numbers(3, *x[1:]), whole_numbers(*kernel)
    shapes = jax.export.symbolic_args_specs(arrays, ["batch, ...", None])
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "tpu"))(*shapes)
    assert "stablehlo.pad" in exported.mlir_module()
    with cpu_kernels.stock_kernels():
        expected = jax.jit(function)(*arrays)
    np.testing.assert_array_equal(exported.call(*arrays), expected)


@pytest.mark.parametrize("pads", [(-1, 1), (-2, 1), (3, 0), (-7, 4)])
def test_an_axis_that_is_cropped_and_padded_gives_the_plain_sums(pads):
    def by_taps(x, kernel):
        x = lax.pad(x, 0.0, [(0, 0, 0), (0, pads[1], 0), (0, 0, 0)])
        x = lax.pad(x, 0.0, [(0, 0, 0), (pads[0], 0, 0), (0, 0, 0)])
        return sum(x[:, tap : tap + x.shape[1] - 2] @ kernel[tap] for tap in range(3))

    arrays = whole_numbers(2, 6, 24), whole_numbers(3, 24, 32)
    found, expected = (with_gradients(f)(*arrays) for f in (convolution((1,), [pads]), by_taps))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)
