import shutil
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from support.raw_files import random_voxels, write_series, write_slice

from tpufit import TpufitError
from tpufit.features.spec import extract, find_examples, new_spec

with warnings.catch_warnings(action="ignore"):
    from nibabel.nicom import dicomwrappers

PYDICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"


def read(path, dtype="float32", size=None, window=None):
    spec = new_spec("volume", size=size, window=window, channels=None, dtype=dtype)
    (example,) = find_examples(spec, path)
    return extract(spec, example.raw)["x"][..., 0]


def by_nibabel(voxels, affine):
    """NiBabel's own reorientation. Its DICOM affines count x to the left and y to the back."""
    turned = nibabel.apply_orientation(voxels, nibabel.io_orientation(affine))
    return turned.transpose(2, 1, 0)


@pytest.mark.parametrize(
    "name", ["dicom_t1_brain/series", "dicom_siemens/dwi_b0", "dicom_siemens/field_map"]
)
def test_real_series_agree_with_nibabel(real_data, name):
    slices = [dicomwrappers.wrapper_from_file(path) for path in (real_data / name).iterdir()]
    slices.sort(key=lambda each: each.slice_indicator)
    affine = slices[0].affine.copy()
    affine[:3, 2] = slices[1].image_position - slices[0].image_position
    expected = by_nibabel(np.stack([each.get_data() for each in slices], axis=-1), affine)
    assert np.array_equal(read(real_data / name), expected)


@pytest.mark.parametrize("name", ["mosaic", "enhanced_multiframe"])
def test_whole_volumes_in_one_file_agree_with_nibabel(real_data, name):
    (path,) = (real_data / "dicom_siemens" / name).iterdir()
    wrapper = dicomwrappers.wrapper_from_file(path)
    assert np.array_equal(read(path), by_nibabel(wrapper.get_data(), wrapper.affine))


@pytest.mark.parametrize(
    "coding", ["implicit", "bigendian", "RLE", "jp2klossless", "jpeg_ls_lossless"]
)
def test_every_encoding_gives_the_same_pixels(coding):
    expected = pydicom.dcmread(PYDICOM_FILES / "MR_small.dcm").pixel_array
    assert np.array_equal(read(PYDICOM_FILES / f"MR_small_{coding}.dcm", "int16")[0], expected)


def test_ct_is_in_hounsfield_units():
    file = pydicom.dcmread(PYDICOM_FILES / "CT_small.dcm")
    expected = pydicom.pixels.apply_modality_lut(file.pixel_array, file)
    assert expected.min() < -800
    assert np.array_equal(read(PYDICOM_FILES / "CT_small.dcm", "int16")[0], expected)


def test_one_body_scanned_in_any_direction_is_one_volume(tmp_path):
    body = random_voxels()
    scans = {
        "axial": (body, (1, 0, 0, 0, 1, 0), (0, 0, 2)),
        "head first": (body[::-1, :, ::-1], (-1, 0, 0, 0, 1, 0), (0, 0, -2)),
        "coronal": (body.transpose(1, 0, 2)[:, ::-1], (1, 0, 0, 0, 0, -1), (0, 2, 0)),
        "sagittal": (body.transpose(2, 0, 1)[:, ::-1], (0, 1, 0, 0, 0, -1), (2, 0, 0)),
    }
    for name, scan in scans.items():
        assert np.array_equal(read(write_series(tmp_path / name, *scan)), body), name
    nibabel.Nifti1Image(body.T, np.diag([-1, -1, 2, 1])).to_filename(tmp_path / "body.nii.gz")
    assert np.array_equal(read(tmp_path / "body.nii.gz"), body)


def test_names_copies_and_reports_do_not_matter(tmp_path):
    body = random_voxels()
    for path in list(write_series(tmp_path, body).iterdir()):
        path.rename(tmp_path / f"1.2.840.{path.stem[-1]}")
    shutil.copy(tmp_path / "1.2.840.3", tmp_path / "copy")
    shutil.copy(PYDICOM_FILES / "rtplan.dcm", tmp_path)
    (tmp_path / "VERSION").write_text("1")
    assert np.array_equal(read(tmp_path), body)


def test_without_positions_the_instance_numbers_give_the_order(tmp_path):
    body = random_voxels((12, 4, 4))
    for number, pixels in enumerate(body):
        write_slice(tmp_path / f"{number}.dcm", pixels, InstanceNumber=number)
    assert np.array_equal(read(tmp_path), body)


def test_monochrome1_is_inverted_and_its_window_with_it(tmp_path):
    body = random_voxels()
    tags = {"BitsStored": 12, "RescaleSlope": 2, "RescaleIntercept": -10}
    write_series(tmp_path, body, PhotometricInterpretation="MONOCHROME1", **tags)
    assert np.array_equal(read(tmp_path), (4095.0 - body) * 2 - 10)
    expected = 255 - np.clip(body * 2.0 - 10, 0, 255)
    assert np.array_equal(read(tmp_path, "uint8", window=[0, 255]), expected)


def test_the_header_window_agrees_with_pydicom(tmp_path):
    body = random_voxels()
    write_series(tmp_path, body, WindowCenter=[100, 7], WindowWidth=[80, 9])
    expected = pydicom.pixels.apply_windowing(body, pydicom.dcmread(tmp_path / "Image-0.dcm"))
    assert np.abs(read(tmp_path, "uint8", window="header") - expected / 257).max() <= 0.501


def test_resampling_bridges_a_missing_slice(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 80, 10, dtype=np.uint16)[:, None, None], (8, 4, 4))
    for path in list(write_series(tmp_path, ramp).iterdir()):
        if pydicom.dcmread(path).pixel_array[0, 0] == 30:
            path.unlink()
    assert np.allclose(read(tmp_path, size=[8, 4, 4]), ramp, atol=1e-3)


def cut(length):
    def damage(folder):
        (folder / "Image-2.dcm").write_bytes((folder / "Image-2.dcm").read_bytes()[:length])

    return damage


def add(shape=(6, 7), **tags):
    return lambda folder: write_slice(folder / "Image-2b.dcm", random_voxels(shape, seed=1), **tags)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (cut(-20), r"Image-2\.dcm: the file ends after 64 of 84 pixel bytes"),
        (cut(420), r"Image-2\.dcm: "),
        (cut(0), r"Image-2\.dcm: it is not DICOM"),
        (add(SeriesInstanceUID="1.9"), "it holds 2 series"),
        (add((3, 3), SeriesInstanceUID="1.2"), r"Image-.*\[3, 3\]"),
        (add(SeriesInstanceUID="1.2", ImagePositionPatient=[0, 0, 2]), "slices at one position"),
        (add(SeriesInstanceUID="1.2", ImageOrientationPatient=[0, 1, 0, 0, 0, 1]), "not parallel"),
        (add(Rows=65535, Columns=65535), "limit is 2,147,483,648"),
    ],
)
def test_a_bad_series_is_named(tmp_path, damage, problem):
    damage(write_series(tmp_path, random_voxels(), SeriesInstanceUID="1.2"))
    with pytest.raises(TpufitError, match=problem) as caught:
        read(tmp_path)
    assert caught.value.code == "bad-file"
