"""The content of each loader workload, as plain files for the peers and packed for tpufit."""

import shutil
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg

from tpufit.augment import RandomResizedCrop
from tpufit.store.encoded_images import EncodedImage
from tpufit.store.writer import DatasetWriter

SIDE = 224
DRAWS = 50_000


class Workload(NamedTuple):
    title: str
    batch_size: int
    # Times the fastest peer. Rows that only copy or resize are bound by what the peers use too.
    target: float | None = None


WORKLOADS = {
    "jpeg": Workload("Original JPEG, from the second epoch", 64, 4),
    "pixels": Workload("Stored 256² pixels", 64),
    "dense": Workload("Dense 128³", 8),
    "binary": Workload("Binary 128³", 8),
    "tokens": Workload("Tokens", 128, 1.5),
    "dicom": Workload("DICOM series", 4),
}


def prepare(name, folder, data):
    """Write `folder/packed`, and the same examples as `folder/*.npy` or raw files."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    photos = sorted(Path(data, "flowers").glob("*/*.jpg"))
    if name == "jpeg":
        files = [path.read_bytes() for path in photos]
        shapes = [(*simplejpeg.decode_jpeg_header(file)[:2], 3) for file in files]
        np.save(folder / "files.npy", np.array(files, object))
        _save_crops(folder, shapes, rng)
        arrays = {"x": list(map(EncodedImage, files, shapes))}
    elif name == "pixels":
        # Four copies, so that the 630 MB cannot stay in the processor's cache.
        pixels = [cv2.resize(simplejpeg.decode_jpeg(p.read_bytes()), (256, 256)) for p in photos]
        arrays = {"x": np.stack(pixels * 4)}
        _save_crops(folder, [(256, 256)] * len(arrays["x"]), rng)
    elif name == "dense":
        arrays = {"x": rng.integers(0, 4096, (128, 128, 128, 128), np.uint16)}
    elif name == "binary":
        arrays = {"x": (rng.integers(0, 10, (96, 128, 128, 128), np.uint8) == 0).astype("float32")}
        np.save(folder / "bits.npy", np.packbits(arrays["x"].reshape(96, -1) > 0, axis=1))
    elif name == "tokens":
        limits = {"x/ids": 30522, "x/mask": 2, "x/segments": 2}
        arrays = {n: rng.integers(0, top, (100_000, 384), np.int32) for n, top in limits.items()}
    else:
        slices = sorted(Path(data, "dicom_t1_brain", "series").iterdir())[:64]
        for patient in range(64):
            (series := folder / "series" / str(patient)).mkdir(parents=True)
            for path in slices:
                shutil.copyfile(path, series / path.name)
        arrays = {"x": np.stack([read_series(series)] * 64)}
    with DatasetWriter(folder / "packed") as writer:
        writer.add_rows(arrays)
        writer.finish()
    if name not in ("jpeg", "dicom"):
        for number, array in enumerate(arrays.values()):
            np.save(folder / f"column-{number}.npy", array)


def _save_crops(folder, shapes, rng):
    """The peers get their random boxes and flips for free, from tpufit's own distribution."""
    crop = RandomResizedCrop(SIDE)
    draws = [
        (index, *crop.choose_box(*shapes[index][:2], rng), rng.integers(2))
        for index in rng.integers(len(shapes), size=DRAWS)
    ]
    np.save(folder / "crops.npy", np.array(draws, np.int32))


def read_series(folder):
    """64 slices in order of position, at 224 by 224, windowed to bytes."""
    import pydicom

    slices = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda s: s.ImagePositionPatient[2])
    planes = [cv2.resize(s.pixel_array, (SIDE, SIDE)) for s in slices]
    return np.stack([cv2.convertScaleAbs(plane, alpha=255 / 1000) for plane in planes])
