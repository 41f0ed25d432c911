import colorsys
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import gradient, write

import tpufit
from tpufit.augment import (
    Compose,
    RandomColor,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomRotation,
)
from tpufit.data.arrays import ArraySource
from tpufit.data.order import example_rng


def apply(augment, x, position=0, **others):
    return augment({"x": x, **others}, example_rng(0, position))


def outcomes(augment, x, count=200):
    return [apply(augment, x, position)["x"] for position in range(count)]


def test_the_random_choices_are_pinned():
    grid = np.arange(100 * 100).reshape(100, 100)
    crop = RandomResizedCrop(8)
    assert [tuple(crop.choose_box(375, 500, example_rng(0, i))) for i in range(2)] == [
        (26, 214, 140, 121),
        (6, 37, 367, 424),
    ]
    assert [x[0, 0] for x in outcomes(RandomCrop(10), grid, 3)] == [121, 7468, 7440]
    assert [x[0, 0] for x in outcomes(RandomFlip("horizontal", "vertical"), grid, 6)] == [
        9999,
        0,
        9900,
        9999,
        99,
        0,
    ]
    turned = apply(RandomRotation(90, keys=("x", "y")), grid, y=grid)
    assert turned["y"][50, 80] == 1951
    color = apply(RandomColor(hue=0.1), np.array([[[200, 100, 50]]], np.uint8))["x"]
    assert color.ravel().tolist() == [147, 82, 61]


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 1000))
def test_a_box_lies_inside_any_image(height, width, position):
    box = RandomResizedCrop(8).choose_box(height, width, example_rng(0, position))
    assert 0 <= box.top < box.top + box.height <= height
    assert 0 <= box.left < box.left + box.width <= width


def test_crops_cover_the_asked_areas_and_ratios():
    crop = RandomResizedCrop(64, scale=(0.2, 0.5), ratio=(0.5, 2))
    spans = np.array([np.ptp(x, axis=(0, 1))[:2] + 2.0 for x in outcomes(crop, gradient(256, 256))])
    areas, ratios = spans.prod(axis=1) / 256**2, spans[:, 1] / spans[:, 0]
    assert (areas.min(), areas.max()) == pytest.approx((0.2, 0.5), abs=0.02)
    assert (ratios.min(), ratios.max()) == pytest.approx((0.5, 2), rel=0.06)


SHAPES = {(9, 12): 2, (9, 12, 1): 2, (9, 12, 3): 2, (9, 12, 7): 2, (6, 9, 12): 3}
SHAPES |= {(6, 9, 12, 1): 3, (6, 9, 12, 3): 3}


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "float32", "bool"])
@pytest.mark.parametrize(("shape", "axes"), SHAPES.items())
def test_every_layout_keeps_its_dtype_and_channels(shape, axes, dtype):
    x = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    same = [RandomRotation(0), RandomColor(0, 0, 0), RandomCrop(shape[:axes])]
    same.append(RandomResizedCrop((9, 12), scale=(1, 1), ratio=(4 / 3, 4 / 3)))
    for augment in same:
        result = apply(augment, x)["x"]
        assert result.dtype == dtype and np.allclose(result, x, atol=1e-3), augment
    steps = Compose(RandomFlip(), RandomRotation(30), RandomResizedCrop((5, 8)), RandomColor())
    result = apply(steps, x)["x"]
    assert (result.shape, result.dtype) == ((*shape[: axes - 2], 5, 8, *shape[axes:]), dtype)
    for direction, axis in zip(
        ("horizontal", "vertical", "depth"), range(axes)[::-1], strict=False
    ):
        seen = {result.tobytes() for result in outcomes(RandomFlip(direction), x, 12)}
        assert seen == {x.tobytes(), np.flip(x, axis).tobytes()}


def test_a_volume_crop_reaches_every_corner():
    volume = np.arange(4 * 5 * 6).reshape(4, 5, 6, 1)
    corners = itertools.product(range(2), range(3), range(2))
    expected = {volume[d : d + 3, h : h + 3, w : w + 5].tobytes() for d, h, w in corners}
    assert {x.tobytes() for x in outcomes(RandomCrop((3, 3, 5)), volume)} == expected


@pytest.mark.parametrize(("size", "padding", "margin"), [(2, 1, 1), (2, 3, 3), (3, 0, 1)])
def test_padding_is_zeros(size, padding, margin):
    x = np.array([[1, 2], [3, 4]])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, margin), (size, size))
    expected = {window.tobytes() for window in windows.reshape(-1, size, size)}
    assert {r.tobytes() for r in outcomes(RandomCrop(size, padding=padding), x, 600)} == expected


def test_frames_and_masks_move_together_and_masks_are_not_blended():
    clip = np.stack([gradient(64, 64)] * 3)
    mask = np.where(clip[..., 0] > 127, 2**60 + 1, 0)
    keys = ("x", "y")
    steps = [RandomResizedCrop(48, keys=keys), RandomFlip("vertical", keys=keys)]
    steps += [RandomRotation(45, keys=keys), RandomCrop(40, keys=keys)]
    for position in range(10):
        result = apply(Compose(*steps), clip, position, y=mask)
        assert (result["x"] == result["x"][0]).all()
        assert set(np.unique(result["y"])) <= {0, 2**60 + 1}
        red = result["x"][..., 0]
        assert (result["y"][red > 135] > 0).all() and not result["y"][red < 120].any()


def test_rotation_stays_within_its_angle():
    angles = [
        np.degrees(np.arctan2(x[32, 52, 0] - x[32, 12, 0], x[52, 32, 0] - x[12, 32, 0]))
        for x in outcomes(RandomRotation(30), gradient(65, 65).astype(np.float32))
    ]
    assert (min(angles), max(angles)) == pytest.approx((-30, 30), abs=1.5)


def test_each_colour_setting_changes_its_own_quantity():
    x = np.array([[[150, 100, 80], [60, 60, 60]]], np.float32)
    gains = [r[0, 1, 0] / 60 for r in outcomes(RandomColor(0.4, 0, 0), x)]
    assert (min(gains), max(gains)) == pytest.approx((0.6, 1.4), abs=0.02)
    contrasted = outcomes(RandomColor(0, 0.5, 0), x)
    assert np.allclose([r.mean() for r in contrasted], x.mean(), atol=1e-3)
    assert max(r.std() for r in contrasted) / x.std() == pytest.approx(1.5, abs=0.02)
    for augment in (RandomColor(0, 0, 1), RandomColor(0, 0, 0, 0.1)):
        assert np.allclose([r[0, 1] for r in outcomes(augment, x)], 60, atol=0.1)
    assert min(np.ptp(r[0, 0]) for r in outcomes(RandomColor(0, 0, 1), x)) < 2
    hues = [colorsys.rgb_to_hsv(*r[0, 0])[0] for r in outcomes(RandomColor(0, 0, 0, 0.1), x)]
    assert np.ptp((np.array(hues) + 0.5) % 1) == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_whole_numbers_clip_and_do_not_wrap(dtype):
    top = np.iinfo(dtype).max
    results = outcomes(RandomColor(0.5, 0, 0), np.full((2, 2, 3), top, dtype), 20)
    assert np.min(results) >= top // 2 and np.max(results) == top


def test_a_function_may_write_in_place_and_add_entries(tmp_path):
    def erase(example, rng):
        example["x"][0] = 0
        return {"sample_weight": 0.5}

    x = np.arange(1, 13).reshape(4, 3)
    for source in (ArraySource(x), write(tmp_path / "out", {"x": x})):
        batch = next(source.subset([2]).batches(2, seed=0, augment=Compose(erase)))
        assert (batch["x"].tolist(), batch["sample_weight"].tolist()) == (
            [[0, 8, 9]] * 2,
            [0.5] * 2,
        )
        assert source[2]["x"].tolist() == [7, 8, 9]


def test_an_example_gets_other_numbers_in_each_pass():
    batch = next(
        ArraySource(np.zeros(1)).batches(9, seed=0, augment=lambda e, r: {"x": r.random()})
    )
    assert len(set(batch["x"])) == 9


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (lambda example, rng: example["x"], "returned a ndarray"),
        (lambda example, rng: {"x": example["x"][: example["y"] + 1]}, "example 0 was"),
        (lambda example, rng: {"y": 0.5 if example["y"] else 0}, "example 0 was"),
        (lambda example, rng: {"z": 1} if example["y"] else {}, "example 0 was"),
        (RandomFlip(keys="image"), r"needs \['image'\]"),
        (RandomFlip(keys=("x", "y")), "to share"),
        (RandomFlip("depth"), "at least 3 axes"),
        (RandomCrop((2, 2, 2)), "at least 3 axes"),
    ],
)
def test_a_bad_augmentation_is_explained(augment, message):
    source = ArraySource(np.zeros((4, 8, 8, 3), np.uint8), np.arange(4))
    with pytest.raises(tpufit.TpufitError, match=message):
        next(source.batches(4, seed=0, augment=augment))


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomResizedCrop(0),
        lambda: RandomResizedCrop((4, 4, 4)),
        lambda: RandomResizedCrop(4.5),
        lambda: RandomResizedCrop(8, scale=(0.5, 2)),
        lambda: RandomResizedCrop(8, ratio=1),
        lambda: RandomCrop(8, padding=-1),
        lambda: RandomFlip("left"),
        lambda: RandomRotation("10"),
        lambda: RandomColor(hue=0.7),
        lambda: Compose([RandomFlip()]),
        lambda: Compose(RandomFlip),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(tpufit.TpufitError) as caught:
        make()
    assert caught.value.code == "bad-argument"


def test_a_function_without_the_generator_is_told_its_arguments(tmp_path):
    dataset = tpufit.pack(np.zeros((2, 3)), tmp_path / "packed")
    with pytest.raises(tpufit.TpufitError, match=r"\(example, rng\)"):
        dataset.batches(2, seed=0, augment=lambda example: example)
    with pytest.raises(TypeError, match="has no len"):
        dataset.batches(2, seed=0, augment=lambda example, rng: len(rng))
