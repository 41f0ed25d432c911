"""Image files inside a dataset: their pixels, crops, and one size for batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.datasets import encode, gradient, write, write_photos

import tpufit
from tpufit.augment import Compose, RandomFlip, RandomResizedCrop
from tpufit.data.arrays import ArraySource
from tpufit.data.opening import open_source
from tpufit.features.images import decode_image
from tpufit.features.resizing import resize_image
from tpufit.store.encoded_images import Box, EncodedImage

KINDS = {
    "4:4:4": {"subsampling": 0},
    "4:2:0": {"subsampling": 2},
    "restarts": {"restart_marker_rows": 1},
    "progressive": {"progressive": True},
    "CMYK": {"mode": "CMYK"},
    "grey": {"mode": "L"},
    "PNG": {"format": "PNG"},
}
IMAGES = {
    kind: encode(gradient(250, 333), quality=95, **options) for kind, options in KINDS.items()
}


@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(0, 249), st.integers(0, 332), st.integers(1, 250), st.sampled_from([9, 40, 300]))
def test_a_crop_shows_the_box(kind, top, left, side, size):
    image, box = IMAGES[kind], Box(top, left, min(side, 250 - top), min(side, 333 - left))
    got, expected = image.crop(box, (size, size)).copy(), image.decode()[box.slices]
    shrink = box.height // len(got)
    assert got.shape == (box.height // shrink, box.width // shrink, 3)
    assert shrink == 1 or min(got.shape[:2]) >= size
    for corner in (np.s_[0, 0], np.s_[-1, -1]):
        assert np.abs(got[corner].astype(int) - expected[corner]).max() <= 6 + 3 * shrink


@pytest.mark.parametrize("kind", KINDS)
def test_each_scale_of_decoding_gives_the_pixels_of_predict(kind):
    noise = np.random.default_rng(0).integers(0, 256, (131, 117, 3), np.uint8)
    for image in (encode(noise, **KINDS[kind]), encode(noise[:17, :16], **KINDS[kind])):
        for size in ((1, 1), (7, 5), (9, 14), (29, 3), (30, 30), (200, 90)):
            assert np.array_equal(image.decode(size), decode_image(image.content, size)), size


def test_a_large_box_is_decoded_at_a_fraction_of_its_size():
    assert IMAGES["4:2:0"].crop(Box(0, 0, 240, 320), (50, 50)).shape == (60, 80, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode(gradient(30, 50), exif=exif).content
    upright = decode_image(content)
    image = EncodedImage(content, upright.shape)
    assert np.array_equal(image.decode(), upright)
    assert (
        np.abs(image.crop(Box(2, 3, 20, 20), (20, 20)) - upright[2:22, 3:23].astype(int)).max() < 16
    )


def test_real_files_decode_as_they_do_for_predict(real_data):
    paths = sorted(real_data.glob("flowers/*/*.jpg"))[::40]
    paths += real_data.glob("awkward_images/pillow/*.jpg")
    paths += sorted(real_data.glob("awkward_images/exif_orientation/*.jpg"))[::3]
    assert len(paths) > 25
    for path in paths:
        expected = decode_image(content := path.read_bytes())
        image = EncodedImage(content, expected.shape)
        assert np.array_equal(image.decode(), expected), path
        assert np.array_equal(image.decode((40, 40)), decode_image(content, (40, 40))), path


def test_many_sizes_need_a_size_for_batches(tmp_path):
    photos = write_photos(tmp_path / "out")
    assert photos[3]["x"].shape == (49, 84, 3)
    assert photos.read([1, 2], ["y"])["y"].tolist() == [1, 0]
    with pytest.raises(tpufit.TpufitError, match=r"resized\(\(224, 224\)\)"):
        photos.batches(4, seed=0)
    with pytest.raises(tpufit.TpufitError, match="RandomResizedCrop"):
        next(photos.batches(4, seed=0, augment=RandomFlip()))


def test_a_read_time_size_gives_the_pixels_of_predict_and_tells_it_the_size(tmp_path):
    photos = write_photos(tmp_path / "out")
    expected = decode_image(encode(gradient(49, 84), quality=95).content, (16, 24))
    for resized in (photos.resized("16x24").subset([3]), photos.subset([3]).resized((16, 24))):
        assert (resized.features["size"], resized.ids) == ([16, 24], ["photo-3"])
        assert np.array_equal(resized[0]["x"], expected)
        assert np.array_equal(next(resized.batches(2, seed=0))["x"], [expected, expected])
    assert photos.features["size"] is None
    assert photos.resized(8).fingerprint() != photos.resized(9).fingerprint()


def test_a_leading_crop_sees_the_original_through_every_view(tmp_path):
    photos = write_photos(tmp_path / "out")
    augment = Compose(RandomResizedCrop(20), RandomFlip())
    views = [
        photos,
        photos.subset(range(12)),
        photos.resized(4),
        photos.resized(4).subset(range(12)),
    ]
    batches = [next(view.batches(8, seed=1, augment=augment))["x"] for view in views]
    assert batches[0].shape == (8, 20, 20, 3)
    assert all(np.array_equal(batch, batches[0]) for batch in batches)


def test_a_job_sizes_its_validation_and_features_like_the_augmented_batches(tmp_path):
    from tpufit.program.workload import Workload

    photos = write_photos(tmp_path / "out")

    def corner(example, rng):
        return {"x": example["x"][:20, :30]}

    workload = Workload.of(tpufit.Job(model=print, data=photos, validation=photos, augment=corner))
    assert workload.validation[0]["x"].shape == workload.columns["x"].shape == (20, 30, 3)
    assert workload.data.features["size"] == [20, 30]
    assert open_source(photos.path, like=workload.data).columns["x"].shape == (20, 30, 3)
    got, expected = (next(s.batches(4, seed=0, augment=corner)) for s in (workload.data, photos))
    assert np.array_equal(got["x"], expected["x"])
    with pytest.raises(tpufit.TpufitError, match="A batch needs one shape"):
        Workload.of(tpufit.Job(model=print, data=photos))


def test_large_stored_pixels_give_the_batches_of_the_same_arrays(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (5, 150, 170, 3), np.uint8)
    stored, arrays = write(tmp_path / "out", {"x": x, "y": x}), ArraySource(x, x)
    assert np.array_equal(stored[3]["x"], x[3])
    both = RandomResizedCrop(32, keys=("x", "y"))
    for augment in (RandomResizedCrop(32), both, RandomFlip()):
        got, expected = (next(s.batches(9, seed=0, augment=augment)) for s in (stored, arrays))
        assert np.array_equal(got["x"], expected["x"]) and np.array_equal(got["y"], expected["y"])
    assert np.array_equal(stored.resized(20)[1]["x"], resize_image(x[1], (20, 20)))
    photos = write(tmp_path / "photos", {"x": x})
    got, expected = (
        next(source.batches(9, seed=0, augment=RandomResizedCrop(32)))
        for source in (photos, ArraySource(x))
    )
    assert np.array_equal(got["x"], expected["x"])
