"""Image files to upright 8-bit RGB arrays."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tpufit.features.array_files import ArrayRow, rows_to_predict
from tpufit.features.bad_files import MOST_PIXELS, bad_file, check_limit, decoding
from tpufit.features.deep_images import deep_values, windowed
from tpufit.features.listing import (
    ARRAY_SUFFIXES,
    IMAGE_SUFFIXES,
    list_files,
    name_examples,
    suffix_of,
)
from tpufit.features.resizing import OPENCV, resize_image
from tpufit.features.spec import Example, FeatureSpec
from tpufit.features.volumes import scans
from tpufit.features.volumes.pictures import read_flat, read_picture
from tpufit.features.volumes.preparation import Window

# Pillow's own guard would refuse the 200-megapixel photos that phones take.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)

# Pillow goes by content, not by name, and hands some of its other formats to outside programs.
Image.init()
_FORMATS = [
    name for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF") if name in Image.OPEN
]
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def find(spec: FeatureSpec, path: Path) -> list[Example]:
    if suffix_of(path.name) in ARRAY_SUFFIXES:
        return rows_to_predict(path)
    if "dicom" in spec.get("formats", ()):
        found = scans.find_scans(list_files(path), pictures=True)
        if dicom := [scan for scan in found if isinstance(scan, scans.DicomSeries)]:
            return name_examples(path, [s.path if path.is_dir() else path for s in dicom], dicom)
    files = list_files(path, IMAGE_SUFFIXES)
    return name_examples(path, files, files)


def extract(spec: FeatureSpec, raw: Path | scans.DicomSeries | ArrayRow) -> dict[str, np.ndarray]:
    if isinstance(raw, scans.DicomSeries):
        return {"x": resize_image(read_picture(raw.files[0], spec.get("window")), spec["size"])}
    if not isinstance(raw, ArrayRow):
        return {"x": read_image(raw, spec["size"], spec.get("window"))}
    pixels = raw.read()
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise bad_file(raw, f"it is {pixels.dtype}{list(pixels.shape)}, not a uint8 image")
    pixels = np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3))
    return {"x": resize_image(np.ascontiguousarray(pixels), spec["size"])}


def requirements(spec: FeatureSpec) -> list[str]:
    opencv = [OPENCV] if spec["size"] or spec.get("window") else []
    return ["pillow>=11", *opencv, *(scans.requirements(spec) if "formats" in spec else [])]


def read_image(path: Path, size: Sequence[int] | None = None, window: Window = None) -> np.ndarray:
    """Decode `path` and, if `size` is given, stretch it to that (height, width).

    Values of more than 8 bits are scaled by `window` or, without one, by the range of their type.
    """
    with decoding(path, "an image"), Path(path).open("rb") as file:
        return _decode(file, size, path, window)


def read_values(raw: Path | scans.DicomSeries) -> np.ndarray:
    """(height, width, channels), with all the bits that the file has."""
    if isinstance(raw, scans.DicomSeries):
        return read_flat(raw.files[0]).voxels[0]
    with decoding(raw, "an image"), raw.open("rb") as file:
        values = deep_values(file, raw)
        return _decode(file, None, raw) if values is None else values


def read_alpha(path: Path) -> np.ndarray | None:
    """The transparency that decoding drops, if the file has any."""
    with decoding(path, "an image"), Image.open(path, formats=tuple(_FORMATS)) as image:
        if not image.has_transparency_data:
            return None
        return np.asarray(image.convert("RGBA").getchannel("A"))


@contextlib.contextmanager
def opened_upright(path: Path) -> Iterator[tuple[Image.Image, bool]]:
    """The image in its own mode, and whether EXIF turned it."""
    with decoding(path, "an image"), Image.open(path, formats=tuple(_FORMATS)) as image:
        check_limit(path, image.size, MOST_PIXELS, "pixels")
        image.load()
        upright = _upright(image)
        yield upright, upright is not image


def stored_size(path: Path) -> tuple[tuple[int, int], int]:
    """Width and height before any turn, and the EXIF orientation."""
    with decoding(path, "an image"), path.open("rb") as file:
        if suffix_of(path.name) in (".tif", ".tiff"):  # Its readers turn it as they decode.
            return read_values(path).shape[1::-1], 1
        with Image.open(file, formats=tuple(_FORMATS)) as image:
            return image.size, _orientation(image)


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """One plane of bytes, turned as an image with this EXIF orientation is."""
    return np.asarray(Image.fromarray(values).transpose(_TURNS[orientation]))


def decode_image(
    data: bytes,
    size: Sequence[int] | None = None,
    where: object = "An image",
    window: Window = None,
) -> np.ndarray:
    """Like `read_image`, for the bytes of a file. Errors call it `where`."""
    with decoding(where, "an image"):
        return _decode(io.BytesIO(data), size, where, window)


def draft_side(size: Sequence[int]) -> int:
    """The least side at which a JPEG is decoded on its way to `size`.

    It decodes several times faster at a fraction of its own size. Twice the size wanted leaves the
    last, visible step to the better filter.
    """
    return 2 * max(size)


def _decode(
    file: io.BufferedIOBase, size: Sequence[int] | None, where: object, window: Window = None
) -> np.ndarray:
    if window and (values := deep_values(file, where)) is not None:
        return resize_image(windowed(values, window), size)
    try:
        image = Image.open(file, formats=_FORMATS)  # type: ignore[arg-type]
    except UnidentifiedImageError:
        raise bad_file(
            where, "it is not an image" if file.seek(0, io.SEEK_END) else "it is empty"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise bad_file(where, f"it has more pixels than the limit of {MOST_PIXELS:,}") from None
    with image:
        check_limit(where, image.size, MOST_PIXELS, "pixels")
        if size:
            image.draft(None, (draft_side(size),) * 2)
        image.load()
        return resize_image(_to_rgb(_upright(image), where), size)


def _orientation(image: Image.Image) -> int:
    try:
        stated = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(stated) if stated in _TURNS else 1
    except Exception:  # Damaged metadata does not spoil the pixels; viewers ignore it too.
        return 1


def _upright(image: Image.Image) -> Image.Image:
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image, where: object) -> np.ndarray:
    if image.mode == "RGB":
        return np.asarray(image)
    if image.mode == "F" or image.mode.startswith("I"):
        return np.repeat(_deep_grey_to_bytes(np.asarray(image), where)[..., None], 3, axis=-1)
    if image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns if a palette loses its alpha in one step.
    return np.asarray(image.convert("RGB"))


def _deep_grey_to_bytes(grey: np.ndarray, where: object) -> np.ndarray:
    """Scale by the range of the type. Pillow's conversion clips, which whitens a 16-bit image."""
    top = 1 if grey.dtype.kind == "f" else 65535
    if not (grey.min() >= 0 and grey.max() <= top):
        raise bad_file(
            where,
            f"its values run from {grey.min()} to {grey.max()}, outside 0 to {top}",
            "Save such images as .npy files, whose values are kept as they are.",
        )
    return (np.rint(grey * 255) if top == 1 else grey >> 8).astype(np.uint8)
