"""Volumes from NumPy, NIfTI and DICOM files, as (depth, height, width, channels)."""

from pathlib import Path

import numpy as np

from tpufit.features.array_files import ArrayRow, main_array, read_array, rows_to_predict
from tpufit.features.bad_files import bad_file
from tpufit.features.dicom_series import read_series
from tpufit.features.listing import (
    ARRAY_SUFFIXES,
    NIFTI_SUFFIXES,
    list_files,
    name_examples,
    suffix_of,
)
from tpufit.features.nifti import read_nifti
from tpufit.features.scans import (
    DicomSeries,
    Scan,
    Sequences,
    find_scans,
    gather_channels,
    path_of,
)
from tpufit.features.spec import Example, FeatureSpec
from tpufit.features.voxels import Volume, prepare, to_dtype

RawVolume = Scan | Sequences | ArrayRow

_MOST_CHANNELS_FIRST = 4
_REQUIREMENTS = {
    "nifti": ["nibabel>=5.2"],
    "dicom": [
        "nibabel>=5.2",
        "pydicom>=3.0.2",
        "pylibjpeg>=2.0",
        "pylibjpeg-libjpeg>=2.1",
        "pylibjpeg-openjpeg>=2.0",
    ],
}


def find(spec: FeatureSpec, path: Path) -> list[Example]:
    if suffix_of(path.name) in ARRAY_SUFFIXES and _stacks_volumes(spec, path):
        return rows_to_predict(path)
    scans = find_scans(list_files(path))
    if not path.is_dir():
        return name_examples(path, [path] * len(scans), scans)
    raws = gather_channels(scans, spec["channels"]) if spec["channels"] else scans
    return name_examples(path, [path_of(raw) for raw in raws], raws)


def extract(spec: FeatureSpec, raw: RawVolume) -> dict[str, np.ndarray]:
    if isinstance(raw, Sequences):
        voxels = _stack_channels(spec, raw)
    else:
        voxels = prepare(read_volume(raw), spec["size"], spec["window"], raw)
    exact = not spec["size"] and not spec["window"]
    return {"x": to_dtype(voxels, spec["dtype"], exact=exact, where=raw)}


def requirements(spec: FeatureSpec) -> list[str]:
    return sorted({line for name in spec["formats"] for line in _REQUIREMENTS.get(name, ())})


def format_of(raw: Scan | ArrayRow) -> str:
    if isinstance(raw, DicomSeries):
        return "dicom"
    return "nifti" if isinstance(raw, Path) and suffix_of(raw.name) in NIFTI_SUFFIXES else "numpy"


def read_volume(raw: Scan | ArrayRow) -> Volume:
    if isinstance(raw, DicomSeries):
        return read_series(raw.files, raw)
    if isinstance(raw, ArrayRow):
        return Volume(_channels_last(raw.read(), raw))
    if format_of(raw) == "nifti":
        return read_nifti(raw)
    return Volume(_channels_last(read_array(raw), raw))


def _channels_last(array: np.ndarray, where: object) -> np.ndarray:
    if not 2 <= array.ndim <= 4 or array.size == 0:
        raise bad_file(where, f"its shape is {list(array.shape)}, and a volume has 2 to 4 axes")
    if array.ndim < 4:
        return array.reshape(-1, *array.shape[-2:], 1)
    if array.shape[0] <= _MOST_CHANNELS_FIRST < array.shape[-1]:
        return np.moveaxis(array, 0, -1)
    return array


def _stack_channels(spec: FeatureSpec, raw: Sequences) -> np.ndarray:
    channels: dict[str, np.ndarray] = {}
    for name, scan in zip(spec["channels"], raw.scans, strict=True):
        if scan is None:
            raise bad_file(raw, f"it has no {name} scan", "Add it, or choose with --channels.")
        channels[name] = prepare(read_volume(scan), spec["size"], spec["window"], scan)
    shapes = {name: list(voxels.shape[:3]) for name, voxels in channels.items()}
    if len({tuple(shape) for shape in shapes.values()}) > 1:
        raise bad_file(
            raw,
            f"its sequences differ in size: {shapes}",
            "Pass --size DEPTHxHEIGHTxWIDTH to bring them to one.",
        )
    return np.concatenate(list(channels.values()), axis=-1)


def _stacks_volumes(spec: FeatureSpec, path: Path) -> bool:
    """Four axes are one volume with channels, or several volumes without."""
    shape = main_array(path)[1].shape
    if len(shape) != 4:
        return len(shape) > 4
    return spec["channel_count"] == 1 and shape[-1] != 1
