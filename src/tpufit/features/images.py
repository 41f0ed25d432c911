"""Image files to upright 8-bit RGB arrays."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from tpufit.errors import TpufitError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp"})


def read_image(path: Path, size: tuple[int, int] | None) -> np.ndarray:
    """Decode `path` and, if `size` is given, stretch it to that (height, width)."""
    try:
        with Image.open(path) as image:
            pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TpufitError(
            "bad-file", f"{path} cannot be read as an image: {error}.", "Replace or remove it."
        ) from error
    if size is None or pixels.shape[:2] == size:
        return pixels
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA)
