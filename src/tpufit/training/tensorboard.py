"""Write scalars in TensorBoard's event format, with neither TensorFlow nor protobuf."""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

TENSORBOARD_FOLDER = "tensorboard"

_CASTAGNOLI = 0x82F63B78
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class EventFile:
    """One file of events in `folder`, made when the first is added."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.tpufit.{os.getpid()}"
        self._is_started = False

    def add(self, scalars_by_step: Mapping[int, Mapping[str, float]]) -> None:
        # Event: wall_time = 1, step = 2, file_version = 3, summary = 5.
        when = b"\x09" + struct.pack("<d", time.time())
        events = [
            when + b"\x10" + _varint(step) + _field(5, _summary(scalars))
            for step, scalars in sorted(scalars_by_step.items())
        ]
        if not self._is_started:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            events.insert(0, when + _field(3, b"brain.Event:2"))
        with self._path.open("ab") as file:
            file.write(b"".join(map(_record, events)))
        self._is_started = True


def _summary(scalars: Mapping[str, float]) -> bytes:
    # Summary: value = 1. Value: tag = 1, simple_value = 2.
    return b"".join(
        _field(1, _field(1, tag.encode(errors="replace")) + b"\x15" + _float32(value))
        for tag, value in scalars.items()
    )


def _float32(value: float) -> bytes:
    return struct.pack("<f", min(max(value, -_LARGEST_FLOAT), _LARGEST_FLOAT))


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _record(content: bytes) -> bytes:
    length = struct.pack("<Q", len(content))
    return length + _masked_crc(length) + content + _masked_crc(content)


def _shifted(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (_CASTAGNOLI if crc & 1 else 0)
    return crc


_CRC_TABLE = [_shifted(byte) for byte in range(256)]


def _masked_crc(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
