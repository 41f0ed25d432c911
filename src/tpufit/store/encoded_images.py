"""Stored images, which are read and decoded only as far as a crop needs."""

import functools
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simplejpeg

from tpufit.features.images import decode_image, draft_side
from tpufit.features.resizing import resize_image

_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_PROGRESSIVE_FRAME = 0xC2
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_ORIENTATION_TAG = 0x0112
_SIDE, _SIDES = struct.Struct(">H"), struct.Struct(">HH")
_LEAST_SCRATCH_BYTES = 4 << 20
_BYTE = np.dtype(np.uint8)

_this_thread = threading.local()

# Pixels, and the call that must fill them just before they are used, unless they are there. If that
# raises ValueError, the image's `crop` has other ways. The call is mostly one of compiled code.
# An image that must be decoded whole has no plan, or a batch's plans would hold all those pixels.
PlannedCrop = tuple[np.ndarray, Callable[[], object] | None]


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def shrink_for(self, at_least: tuple[int, int]) -> int:
        """The inverse DCT can shrink by 2, 4 or 8 for less work than at full size."""
        if self.height < 2 * at_least[0] or self.width < 2 * at_least[1]:
            return 1
        room = min(self.height // at_least[0], self.width // at_least[1])
        return 2 if room < 4 else 4 if room < 8 else 8

    def cut(self, pixels: np.ndarray, shrink: int = 1) -> np.ndarray:
        """This part of an image that was decoded `shrink` times smaller."""
        top, left, height, width = self
        if shrink > 1:
            top, left, height, width = (
                top // shrink,
                left // shrink,
                height // shrink,
                width // shrink,
            )
        return pixels[top : top + height, left : left + width]


class EncodedImage(NamedTuple):
    """The bytes of an image file, and the `shape` (height, width, 3) that they decode to."""

    content: bytes
    shape: tuple[int, ...]

    def decode(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """The pixels that `predict` gets from the same file at the same `size`."""
        if frame := plain_jpeg_frame(self.content):
            try:
                return _decode_like_pillow(self.content, frame, size)
            except ValueError:  # Pillow accepts some flaws and samplings that TurboJPEG does not.
                pass
        return np.require(decode_image(self.content, size), requirements=["C", "W"])

    def crop(self, box: Box, at_least: tuple[int, int]) -> np.ndarray:
        """The pixels in `box`, at a lower resolution where that still gives `at_least`.

        They are valid until this thread's next crop.
        """
        pixels = fetched(self.plan_crop(box, at_least))
        return box.cut(self.decode()) if pixels is None else pixels

    def plan_crop(self, box: Box, at_least: tuple[int, int]) -> PlannedCrop | None:
        if not (frame := plain_jpeg_frame(self.content)):
            return None
        content = memoryview(bytearray(self.content))
        return plan_jpeg_crop(content, frame, box, box.shrink_for(at_least))


class UnreadImage(NamedTuple):
    """RGB pixels from the byte `start` of a file on, with the methods of an `EncodedImage`."""

    read_into: Callable[[int, np.ndarray], None]
    start: int
    shape: tuple[int, ...]

    def decode(self) -> np.ndarray:
        pixels = np.empty(self.shape, np.uint8)
        self.read_into(self.start, pixels.reshape(-1))
        return pixels

    def crop(self, box: Box, at_least: tuple[int, int]) -> np.ndarray:
        pixels, read = self.plan_crop(box, at_least)
        read()
        return pixels

    def plan_crop(
        self, box: Box, at_least: tuple[int, int]
    ) -> tuple[np.ndarray, Callable[[], object]]:
        (read_into, start, shape), (top, left, height, width) = self, box
        line = 3 * shape[1]
        lines = _scratch(height * line)
        pixels = np.ndarray((height, width, 3), _BYTE, lines, 3 * left, (line, 3, 1))
        return pixels, functools.partial(read_into, start + top * line, lines)


def fetched(plan: PlannedCrop | None) -> np.ndarray | None:
    """The pixels of `plan`, unless there is none or it fails."""
    if plan is None:
        return None
    pixels, fetch = plan
    try:
        if fetch:
            fetch()
    except ValueError:
        return None
    return pixels


def plan_jpeg_crop(
    content: memoryview, frame: int, box: Box, shrink: int
) -> tuple[np.ndarray, Callable[[], object]]:
    """A `PlannedCrop` of a plain JPEG, whose `content` it changes."""
    if content[frame + 1] in _SEQUENTIAL_FRAMES:
        # Told that the image ends with the box, the decoder leaves the rows below it alone.
        _SIDE.pack_into(content, frame + 5, box.top + box.height)
    pixels, decode = _plan_decoding(content, frame, shrink, is_whole=False)
    return box.cut(pixels, shrink), decode


def plan_whole_jpeg(
    content: memoryview, frame: int, shrink: int
) -> tuple[np.ndarray, Callable[[], object]] | None:
    """All of a plain JPEG as a crop decodes it, in memory of its own.

    Where a crop might come out otherwise, this is None, or its call raises ValueError.
    """
    # The decoder picks its scale by the size wanted, which in a sliver several scales give.
    if _SIDES.unpack_from(content, frame + 5)[1] < 8:
        return None
    return _plan_decoding(content, frame, shrink, is_whole=True)


def _scratch(size: int) -> np.ndarray:
    """Bytes that are likely in the cache, and the same for all that this thread plans."""
    scratch = getattr(_this_thread, "scratch", None)
    if scratch is None or size > len(scratch):
        scratch = _this_thread.scratch = np.empty(max(2 * size, _LEAST_SCRATCH_BYTES), np.uint8)
    return scratch[:size]


def _decode_like_pillow(content: bytes, frame: int, size: tuple[int, int] | None) -> np.ndarray:
    """`decode_image` of a plain JPEG, by the same library, in a tenth of the time in Python."""
    height, width = _SIDES.unpack_from(content, frame + 5)
    least = draft_side(size) if size else max(height, width)
    shrink = Box(0, 0, height, width).shrink_for((least, least))
    rows, columns = -(-height // shrink), -(-width // shrink)
    if shrink > 1 and min(rows, columns) < 8:
        raise ValueError("several scales may give so small a size")
    return resize_image(simplejpeg.decode_jpeg(content, "RGB", False, False, rows, columns), size)


def _plan_decoding(
    content: memoryview, frame: int, shrink: int, *, is_whole: bool
) -> tuple[np.ndarray, Callable[[], object]]:
    height, width = _SIDES.unpack_from(content, frame + 5)
    rows, columns = -(-height // shrink), -(-width // shrink)
    size = rows * columns * 3
    memory = np.empty(size, np.uint8) if is_whole else _scratch(size)
    # By position, which holds the lock for less: the fast DCT and upsampling, the size, strictness.
    arguments = (content, "RGB", True, True, rows, columns, 1, memory.data, is_whole)
    return memory.reshape(rows, columns, 3), functools.partial(simplejpeg.decode_jpeg, *arguments)


def plain_jpeg_frame(content: bytes | memoryview) -> int | None:
    """Where the frame header is, if this is an upright 8-bit grey or colour JPEG."""
    if content[:2] != b"\xff\xd8":
        return None
    position, frame = 2, None
    try:
        while content[position] == 0xFF and (marker := content[position + 1]) != _START_OF_SCAN:
            end = position + 2 + (content[position + 2] << 8 | content[position + 3])
            if marker == _APP1 and _may_turn(bytes(content[position + 4 : end])):
                return None
            if marker in _SEQUENTIAL_FRAMES or marker == _PROGRESSIVE_FRAME:
                if content[position + 4] != 8 or content[position + 9] not in (1, 3):
                    return None
                frame = position
            position = end
        return frame if content[position] == 0xFF else None
    except (IndexError, struct.error):
        return None


def _may_turn(segment: bytes) -> bool:
    """Whether EXIF or XMP metadata might ask for a rotation or a mirror image."""
    if not segment.startswith(b"Exif\0\0"):
        says_upright = b'tiff:Orientation="1"' in segment or b"tiff:Orientation>1<" in segment
        return b"tiff:Orientation" in segment and not says_upright
    order = "<" if segment[6:8] == b"II" else ">"
    directory = 6 + struct.unpack_from(f"{order}I", segment, 10)[0]
    count = struct.unpack_from(f"{order}H", segment, directory)[0]
    entries = struct.iter_unpack(f"{order}HHIH2x", segment[directory + 2 :][: 12 * count])
    return any(
        tag == _ORIENTATION_TAG and (kind, value) != (3, 1) for tag, kind, _, value in entries
    )
