from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image
from support.raw_files import random_voxels

from tpufit import TpufitError
from tpufit.features import array_files
from tpufit.features.resizing import resize_volume
from tpufit.features.spec import extract, find_examples, new_spec

NIBABEL_FILES = Path(nibabel.__file__).parent / "tests/data"


def spec(dtype="float32", size=None, window=None):
    return new_spec("volume", size=size, window=window, channels=None, dtype=dtype, channel_count=1)


@pytest.mark.parametrize(
    "name", ["anatomical.nii", "functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz"]
)
def test_nifti_agrees_with_nibabel(name):
    canonical = nibabel.as_closest_canonical(nibabel.load(NIBABEL_FILES / name)).get_fdata()
    expected = canonical.reshape(*canonical.shape[:3], -1)[::-1, ::-1].transpose(2, 1, 0, 3)
    assert np.array_equal(extract(spec(), NIBABEL_FILES / name)["x"], expected.astype(np.float32))


@pytest.mark.parametrize("size", [(5, 9), (40, 13), (31, 50)])
def test_resampling_agrees_with_pillow_along_every_axis(size):
    picture = random_voxels((20, 30), "float32")
    expected = np.asarray(Image.fromarray(picture).resize(size[::-1], Image.Resampling.BILINEAR))
    for axis in range(3):
        volume = np.expand_dims(picture, axis)[..., None]
        resized = resize_volume(volume, np.insert(size, axis, 1))
        assert np.allclose(resized.squeeze(), expected, atol=1e-3)


def test_the_automatic_window_ignores_outliers_and_nan(tmp_path):
    voxels = np.linspace(1000, 2000, 8000).reshape(20, 20, 20)
    voxels[0, 0, :2] = 1e9, np.nan
    np.save(tmp_path / "a.npy", voxels)
    x = extract(spec("uint8", window="auto"), tmp_path / "a.npy")["x"]
    assert x.ravel()[[0, 1, 2, -1]].tolist() == [255, 0, 0, 255]
    assert abs(int(x.ravel()[4000]) - 127) <= 1


def test_values_that_would_wrap_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.full((2, 2, 2), 300))
    with pytest.raises(TpufitError, match="holds 300, but the dataset is uint8"):
        extract(spec("uint8"), tmp_path / "a.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_stacks_are_mapped_and_read_exactly(tmp_path, monkeypatch, save):
    monkeypatch.setattr(array_files, "_MOST_BYTES_IN_MEMORY", 0)
    stack = np.asfortranarray(random_voxels((3, 5, 6, 7), ">i2"))
    save(tmp_path / "a.npz", y=np.arange(3), x=stack)
    rows = [extract(spec("int16"), e.raw)["x"] for e in find_examples(spec(), tmp_path / "a.npz")]
    assert isinstance(array_files.open_stack(tmp_path / "a.npz", "x"), np.memmap)
    assert np.array_equal(np.stack(rows)[..., 0], stack)


def test_bad_files_are_named(tmp_path):
    np.save(tmp_path / "pickle.npy", np.array([[[{}]]]), allow_pickle=True)
    np.save(tmp_path / "flat.npy", np.zeros(9))
    np.save(tmp_path / "cut.npy", np.zeros((4, 4, 4)))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-12])
    with (tmp_path / "huge.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (9999,) * 3}
        np.lib.format.write_array_header_1_0(file, header)
    np.savez(tmp_path / "two.npz", a=np.zeros((2, 2, 2)), b=np.zeros((2, 2, 2)))
    (tmp_path / "cut.nii.gz").write_bytes((NIBABEL_FILES / "example4d.nii.gz").read_bytes()[:9000])
    problems = {
        "pickle.npy": "pickled Python objects",
        "flat.npy": "2 to 4 axes",
        "cut.npy": "ends after 500 of 512",
        "huge.npy": "limit is 2,147,483,648",
        "two.npz": "not clear which",
        "cut.nii.gz": "cannot be read as NIfTI",
    }
    for name, problem in problems.items():
        with pytest.raises(TpufitError, match=f"{name}: .*{problem}"):
            extract(spec(), tmp_path / name)
