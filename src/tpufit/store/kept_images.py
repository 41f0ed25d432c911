"""Keep decoded images in memory, so that only the first epoch decodes them.

Nothing is evicted. A shuffled epoch wants every image once, so no image deserves another's place.
"""

import contextlib
import contextvars
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from tpufit.console import format_bytes, say
from tpufit.hardware.detection import usable_memory
from tpufit.storage.transfers import size_in
from tpufit.store.encoded_images import (
    Box,
    EncodedImage,
    PlannedCrop,
    fetched,
    plain_jpeg_frame,
    plan_jpeg_crop,
    plan_whole_jpeg,
)

LIMIT_VARIABLE = "TPUFIT_DECODED_LIMIT"
_SHARE_OF_MEMORY = 0.25
# The array's header, its key and their place in a dict.
_BYTES_AN_ENTRY = 300
_NOT_PLAIN = -1

# A function that reads so many bytes from a start, its two arguments, and the shape they decode to.
UnreadFile = tuple[Callable[[int, int], np.ndarray], int, int, tuple[int, ...]]

_is_keeping = contextvars.ContextVar("is_keeping", default=False)
is_keeping = _is_keeping.get


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """The images that this thread reads in the block will be wanted again."""
    token = _is_keeping.set(True)
    try:
        yield
    finally:
        _is_keeping.reset(token)


class Shelf:
    """The decoded images of one column. All shelves of the process share one limit."""

    _all: ClassVar["weakref.WeakSet[Shelf]"] = weakref.WeakSet()
    _lock = threading.Lock()
    # Their sizes together, or more: those that are gone are only taken off when it matters.
    _most_used = 0

    def __init__(self, find: Callable[[int], UnreadFile], count: int) -> None:
        self._find = weakref.WeakMethod(find)  # So that dropping a dataset frees them at once.
        # Each `plain_jpeg_frame` that has been worked out, and 0 for the others.
        self.frames = np.zeros(count, np.int32).data
        self.pixels: dict[tuple[int, Any], np.ndarray] = {}
        self.shapes: dict[int, tuple[int, ...]] = {}
        self.size = 0
        self._is_full = False
        self._limit: int | None = None
        with self._lock:
            self._all.add(self)

    def images(self, indices: list[int]) -> Iterator["KeptImage"]:
        shapes, find = self.shapes, self.finder()
        for index in indices:
            if shape := shapes.get(index):
                yield KeptImage(self, index, shape, None)
            else:
                file = find(index)
                yield KeptImage(self, index, file[3], file)

    def finder(self) -> Callable[[int], UnreadFile]:
        find = self._find()
        assert find is not None
        return find

    @property
    def has_room(self) -> bool:
        if self._limit is None:
            share = int(usable_memory() * _SHARE_OF_MEMORY)
            self._limit = size_in(LIMIT_VARIABLE) if os.environ.get(LIMIT_VARIABLE) else share
            self._is_full = not self._limit
        return not self._is_full

    def keep(self, image: "KeptImage", form: Any, pixels: np.ndarray) -> bool:
        """Take `pixels` for good, unless there is no room."""
        if self._is_full:
            return False
        size = pixels.nbytes + _BYTES_AN_ENTRY
        with self._lock:
            if not self.has_room or (image.index, form) in self.pixels:
                return False
            if size + Shelf._most_used > (limit := self._limit or 0):
                Shelf._most_used = sum(shelf.size for shelf in self._all)
            if size + Shelf._most_used > limit:
                self._is_full = True
                say(
                    f"Decoded images have filled their {format_bytes(limit)} of memory, so the "
                    f"others are decoded in each epoch. {LIMIT_VARIABLE} sets that size."
                )
                return False
            self.size += size
            Shelf._most_used += size
            pixels.flags.writeable = False
            self.pixels[image.index, form], self.shapes[image.index] = pixels, image.shape
        return True


class KeptImage:
    """Gives the pixels of its `EncodedImage`, which it reads only for those that are not kept.

    An image is kept in each form that was asked for: at a size, or shrunk by a factor for crops.
    """

    __slots__ = ("_file", "_shelf", "index", "shape")

    def __init__(
        self, shelf: Shelf, index: int, shape: tuple[int, ...], file: UnreadFile | None
    ) -> None:
        self._shelf, self.index, self.shape, self._file = shelf, index, shape, file

    def decode(self, size: tuple[int, int] | None = None) -> np.ndarray:
        pixels = self.shared(size)
        return pixels if pixels.flags.writeable else pixels.copy()

    def crop(self, box: Box, at_least: tuple[int, int]) -> np.ndarray:
        if (pixels := fetched(self.plan_crop(box, at_least))) is not None:
            return pixels
        if self._shelf.frames[self.index] == _NOT_PLAIN:
            return box.cut(self.shared(None, "whole"))
        return self._encoded().crop(box, at_least)

    def plan_crop(self, box: Box, at_least: tuple[int, int]) -> PlannedCrop | None:
        shelf, index, shrink = self._shelf, self.index, box.shrink_for(at_least)
        if self._file is None:
            if (pixels := shelf.pixels.get((index, shrink))) is not None:
                return box.cut(pixels, shrink), None
            if (pixels := shelf.pixels.get((index, "whole"))) is not None:
                return box.cut(pixels), None
        if (frame := shelf.frames[index]) != _NOT_PLAIN:
            content = self._content().data
            frame = shelf.frames[index] = frame or plain_jpeg_frame(content) or _NOT_PLAIN
        if frame == _NOT_PLAIN:
            return None
        if shelf.has_room and (whole := plan_whole_jpeg(content, frame, shrink)):
            return box.cut(whole[0], shrink), functools.partial(self._keep, shrink, *whole)
        return plan_jpeg_crop(content, frame, box, shrink)

    def _keep(self, shrink: int, pixels: np.ndarray, decode: Callable[[], object]) -> None:
        decode()
        self._shelf.keep(self, shrink, pixels)

    def shared(self, size: tuple[int, int] | None, form: Any = None) -> np.ndarray:
        """`decode` without the copy, for a caller who only reads."""
        pixels = self._shelf.pixels.get((self.index, form or size))
        if pixels is None:
            pixels = self._encoded().decode(size)
            self._shelf.keep(self, form or size, pixels)
        return pixels

    def _encoded(self) -> EncodedImage:
        return EncodedImage(self._content().tobytes(), self.shape)

    def _content(self) -> np.ndarray:
        read, start, size, _ = self._file or self._shelf.finder()(self.index)
        return read(start, size)
