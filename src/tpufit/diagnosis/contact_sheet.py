"""Draw labelled examples on one image, to check by eye what the model will be given."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

_TILE = 128
_CAPTION = 30
_GAP = 6
_COLUMNS = 8


def as_picture(array: np.ndarray) -> Image.Image | None:
    """An image as it is, the middle slice of a volume or clip, or None for any other array."""
    if array.ndim == 4 or (array.ndim == 3 and array.shape[-1] > 4):
        array = array[len(array) // 2]
    if array.ndim == 3:
        array = array if array.shape[-1] == 3 else array[..., 0]
    if array.ndim not in (2, 3) or min(array.shape[:2]) < 4:
        return None
    if array.dtype != np.uint8 or array.max() < 32:
        values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        array = ((values - values.min()) * 255 / (np.ptp(values) or 1)).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(array)).convert("RGB")


def write_contact_sheet(path: Path, tiles: Sequence[tuple[Image.Image, str, str]]) -> None:
    """Each tile is a picture with two lines of caption."""
    columns = min(_COLUMNS, len(tiles))
    across, down = _TILE + _GAP, _TILE + _CAPTION + _GAP
    size = (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    for number, (picture, *caption) in enumerate(tiles):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        method = Image.Resampling.NEAREST if max(picture.size) < _TILE else Image.Resampling.BICUBIC
        sheet.paste(ImageOps.pad(picture, (_TILE, _TILE), method, color="#eeeeee"), (left, top))
        for row, (text, colour) in enumerate(zip(caption, ("black", "#666666"), strict=True)):
            text = " ".join(text[:40].encode(errors="replace").decode().split())
            while pen.textlength(text) > _TILE:
                text = text[:-1]
            pen.text((left, top + _TILE + 2 + 13 * row), text, fill=colour)
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path, "PNG")
