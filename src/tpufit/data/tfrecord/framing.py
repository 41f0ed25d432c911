"""The TFRecord container: each record is its length, a checksum of that, its bytes, and theirs."""

import contextlib
import gzip
import io
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import google_crc32c

from tpufit.errors import TpufitError
from tpufit.features.bad_files import bad_file

MOST_RECORD_BYTES = 1 << 30
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_GZIP_MAGIC = b"\x1f\x8b"
_MASK_DELTA = 0xA282EAD8

OnBad = Callable[[TpufitError], None]


def refuse(error: TpufitError) -> NoReturn:
    raise error


def checksum(content: bytes) -> int:
    crc = int(google_crc32c.value(content))
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def frame(content: bytes) -> bytes:
    header = _HEADER.pack(len(content), checksum(len(content).to_bytes(8, "little")))
    return b"".join((header, content, _FOOTER.pack(checksum(content))))


def place(path: Path, number: int) -> str:
    return f"{path}, record {number}"


def read_records(
    path: Path, on_bad: OnBad = refuse, expected: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """The intact records with their numbers. If `on_bad` returns, reading goes on where it can.

    A file cut off between two records looks whole, unless the `expected` count is known.
    """
    number = 0
    try:
        with _opened(path) as file:
            while header := file.read(_HEADER.size):
                content, footer = _read_body(file, header)
                if footer == checksum(content):
                    yield number, content
                else:
                    on_bad(bad_file(place(path, number), "it does not match its checksum"))
                number += 1
    except (OSError, EOFError, zlib.error) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        on_bad(bad_file(place(path, number), f"{reason}, so nothing from here on can be read"))
        return
    if expected not in (None, number):
        on_bad(bad_file(path, f"it has {number:,} records, but {expected:,} were written"))


def starts_with_a_record(path: Path) -> bool:
    try:
        with _opened(path) as file:
            return _is_header(file.read(_HEADER.size))
    except (OSError, EOFError, zlib.error):
        return False


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == checksum(header[:8])


def _read_body(file: io.BufferedIOBase, header: bytes) -> tuple[bytes, int]:
    if len(header) < _HEADER.size:
        raise EOFError("the file ends inside its header")
    if not _is_header(header):
        raise OSError("its header is damaged, or this is not a TFRecord file, plain or gzip")
    length = _HEADER.unpack(header)[0]
    if length > MOST_RECORD_BYTES:
        raise OSError(f"it declares {length:,} bytes, and the limit is {MOST_RECORD_BYTES:,}")
    content, footer = file.read(length), file.read(_FOOTER.size)
    if len(footer) < _FOOTER.size:
        seen = len(content) + len(footer)
        raise EOFError(f"the file ends after {seen:,} of its {length + _FOOTER.size:,} bytes")
    return content, _FOOTER.unpack(footer)[0]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """Goes by content: TensorFlow does not add .gz to a name, and a length can look like gzip."""
    with path.open("rb") as file:
        start = file.read(_HEADER.size)
        file.seek(0)
        if start.startswith(_GZIP_MAGIC) and not _is_header(start):
            with gzip.GzipFile(fileobj=file) as unzipped:
                yield unzipped
        else:
            yield file
