"""NIfTI files to volumes. A fourth axis becomes the channels."""

from pathlib import Path
from typing import Any

import numpy as np

from tpufit.errors import import_extra
from tpufit.features.bad_files import MOST_VOXELS, bad_file, check_limit, decoding
from tpufit.features.voxels import Volume

# NIfTI's axes point right, forward and up; DICOM's left, back and up.
_TO_DICOM_AXES = np.array([-1, -1, 1])


def read_nifti(path: Path) -> Volume:
    with decoding(path, "NIfTI"):
        image = _open(path)
        voxels = np.asarray(image.dataobj).astype(_dtype(image), copy=False)
        low, high = float(image.header["cal_min"]), float(image.header["cal_max"])
        return Volume(
            voxels.reshape(*(*image.shape, 1, 1)[:3], -1),
            directions=image.affine[:3, :3].T * _TO_DICOM_AXES,
            header_window=(low, high) if high > low else None,
        )


def nifti_dtype(path: Path) -> np.dtype:
    with decoding(path, "NIfTI"):
        return _dtype(_open(path))


def _open(path: Path) -> Any:
    image = import_extra("nibabel", "medical", "Reading NIfTI").load(path, mmap=False)
    check_limit(path, image.shape, MOST_VOXELS, "voxels")
    if image.get_data_dtype().kind not in "iuf":
        raise bad_file(path, f"it holds {image.get_data_dtype()} values, not plain numbers")
    return image


def _dtype(image: Any) -> np.dtype:
    stored = image.get_data_dtype().newbyteorder("=")
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    return np.result_type(stored, np.float32) if is_scaled else stored
