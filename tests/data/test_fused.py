"""Augmenting photos in the batch gives what the steps give one example at a time."""

import tracemalloc

import cv2
import numpy as np
import pytest
from support.datasets import IMAGE_FEATURES, encode, write, write_photos

import tpufit
from tpufit.augment import (
    Compose,
    RandomColor,
    RandomCrop,
    RandomErasing,
    RandomFlip,
    RandomResizedCrop,
    RandomRotation,
)
from tpufit.data.arrays import ArraySource
from tpufit.data.augmentations import turn_about_centre
from tpufit.data.feeding import Feed
from tpufit.data.fused import FusedSteps

EVERYTHING = Compose(
    RandomErasing(0.8),
    RandomFlip("vertical", "horizontal"),
    RandomColor(0.9, 0.9, 0.9, 0.5),
    RandomRotation(180),
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("fused"), np.random.default_rng(0)
    large, y = rng.integers(0, 256, (3, 150, 170, 3), np.uint8), np.arange(3, dtype=np.int32)
    small = large[:, :21, :34]
    files = write_photos(folder / "files")
    return {
        "files": files.resized((20, 30)).subset(range(2, 11)),
        "combined": tpufit.combine(files.subset([5, 0, 2]), files.subset([7, 8])).resized(9),
        "large rows": write(folder / "large", {"x": large, "y": y}),
        "small rows": write(folder / "small", {"x": small, "y": y}),
        "arrays": ArraySource(small, y, y / 2),
    }


@pytest.mark.parametrize("name", ["files", "combined", "large rows", "small rows", "arrays"])
@pytest.mark.parametrize(
    "augment",
    [
        RandomResizedCrop(8),
        RandomFlip(),
        Compose(RandomResizedCrop((30, 70)), RandomFlip()),
        Compose(Compose(RandomResizedCrop((13, 9))), EVERYTHING),
        EVERYTHING,
    ],
)
def test_the_batches_are_those_of_the_separate_steps(sources, name, augment):
    source, separate = sources[name], Compose(augment, lambda example, rng: {})
    assert FusedSteps.of(augment, source.columns) and not FusedSteps.of(separate, source.columns)
    batches = []
    for each in (augment, separate):
        fill, columns = source._filling(2**63 + 1, each)
        batches.append({n: np.empty((20, *c.shape), c.dtype) for n, c in columns.items()})
        fill(np.arange(20) % len(source), np.arange(20) * 3, batches[-1])
    np.testing.assert_equal(*batches)


def test_images_that_are_decoded_whole_are_not_all_held_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUFIT_DECODED_LIMIT", "0")
    pixels, rows = np.zeros((400, 400, 3), np.uint8), np.arange(24)
    source = write(tmp_path / "png", {"x": [encode(pixels, "PNG")] * 24}, None, IMAGE_FEATURES)
    fill, _ = source._filling(0, RandomResizedCrop(8))
    tracemalloc.start()
    try:
        fill(rows, rows, {"x": np.empty((24, 8, 8, 3), np.uint8)})
        assert tracemalloc.get_traced_memory()[1] < 8 * pixels.nbytes
    finally:
        tracemalloc.stop()


def test_steps_that_may_do_more_are_left_as_they_are(sources):
    class Rarely(RandomFlip):
        def __call__(self, example, rng):
            return {}

    for augment in (
        Rarely(),
        RandomCrop(4),
        RandomFlip(keys=("x", "y")),
        RandomFlip("depth"),
        Compose(RandomFlip(), RandomResizedCrop(4)),
    ):
        assert FusedSteps.of(augment, sources["arrays"].columns) is None, augment


def test_processes_are_allowed_but_not_advised(sources):
    feed = Feed(sources["arrays"], 0, EVERYTHING)
    feed.check_processes()
    assert not feed.suits_processes
    assert Feed(sources["arrays"], 0, Compose(EVERYTHING, lambda example, rng: {})).suits_processes


def test_a_turn_has_the_matrix_of_opencv():
    for angle in np.random.default_rng(0).uniform(-180, 180, 50).tolist():
        expected = cv2.getRotationMatrix2D((16.5, 10), angle, 1)
        np.testing.assert_allclose(turn_about_centre(21, 34, angle), expected, rtol=0, atol=1e-13)
