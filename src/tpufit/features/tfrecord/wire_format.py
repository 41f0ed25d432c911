"""TFRecord's checksummed container, and the `tf.train.Example` messages inside it."""

import contextlib
import functools
import gzip
import io
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tpufit.errors import TpufitError
from tpufit.features.bad_files import MOST_RECORD_BYTES, bad_file
from tpufit.features.limited_reading import GZIP_MAGIC, check_gzip_start
from tpufit.features.tfrecord.framing import FOOTER, HEADER, checksum

# The members of TensorFlow's DataType that hold plain numbers.
_TENSOR_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    9: "int64",
    10: "bool",
    17: "uint16",
    19: "float16",
    22: "uint32",
}
# Message: {field: (number, type)}, where * repeats. A map is a list of entries on the wire.
_MESSAGES = {
    "BytesList": {"value": (1, "*bytes")},
    "FloatList": {"value": (1, "*float")},
    "Int64List": {"value": (1, "*int64")},
    "Feature": {"strings": (1, "BytesList"), "floats": (2, "FloatList"), "ints": (3, "Int64List")},
    "Entry": {"key": (1, "string"), "feature": (2, "Feature")},
    "Features": {"entries": (1, "*Entry")},
    "Example": {"features": (1, "Features"), "feature_lists": (2, "bytes")},
    "Axis": {"size": (1, "int64")},
    "Shape": {"axes": (2, "*Axis")},
    "Tensor": {"dtype": (1, "int32"), "shape": (2, "Shape"), "content": (4, "bytes")},
}

OnBad = Callable[[TpufitError], None]
# A feature is an int64 or float32 vector, or a list of byte strings.
Value = np.ndarray | list[bytes]
Record = dict[str, Value]


def refuse(error: TpufitError) -> NoReturn:
    raise error


def place(path: Path, number: int) -> str:
    return f"{path}, record {number}"


def read_records(
    path: Path,
    on_bad: OnBad = refuse,
    expected: int | None = None,
    number: int = 0,
    offset: int = 0,
    stop: int | None = None,
) -> Iterator[tuple[int, bytes]]:
    """The intact records with their numbers. If `on_bad` returns, reading goes on where it can.

    A file cut off between two records looks whole, unless the `expected` count is known.
    Reading starts with the record `number`, at the byte `offset`, and ends before `stop`.
    """
    try:
        check_gzip_start(path)
    except TpufitError as error:
        on_bad(error)
        return
    try:
        with _opened(path) as file:
            file.seek(offset)
            while number != stop and (header := file.read(HEADER.size)):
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
    if stop is None and expected not in (None, number):
        on_bad(bad_file(path, f"it has {number:,} records, but {expected:,} were written"))


def record_starts(path: Path) -> Iterator[tuple[int, int]]:
    """The offset and the size of each record of a plain file, as far as its headers are sound."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        offset = 0
        while _is_header(header := file.read(HEADER.size)):
            if (length := HEADER.unpack(header)[0]) > MOST_RECORD_BYTES:
                return
            yield offset, (size := HEADER.size + length + FOOTER.size)
            offset = file.seek(offset + size)


def starts_with_a_record(path: Path) -> bool:
    try:
        with _opened(path) as file:
            return _is_header(file.read(HEADER.size))
    except (OSError, EOFError, zlib.error):
        return False


def parse_example(content: bytes, where: str) -> Record:
    """The features that have a kind. Of two with one name the last counts, as in TensorFlow."""
    from google.protobuf.message import DecodeError

    try:
        example = _message_classes()["Example"].FromString(content)
    except (DecodeError, UnicodeDecodeError):
        raise bad_file(where, "it is not a tf.train.Example") from None
    if example.feature_lists:
        raise bad_file(
            where,
            "it is a tf.train.SequenceExample, and only tf.train.Example is read",
            "Parse it with tf.data, and pass that dataset to tpufit.pack.",
        )
    example.DiscardUnknownFields()
    record: Record = {}
    for entry in example.features.entries:
        feature = entry.feature
        match feature.WhichOneof("kind"):
            case "strings":
                record[entry.key] = list(feature.strings.value)
            case "ints":
                record[entry.key] = np.array(feature.ints.value, np.int64)
            case "floats":
                # Written out again, a list ends in its values, which saves a Python float each.
                floats = feature.floats
                packed, count = floats.SerializeToString(), len(floats.value)
                record[entry.key] = np.frombuffer(packed, "<f4", count, len(packed) - 4 * count)
    return record


def serialize_example(record: Mapping[str, Value]) -> bytes:
    example = _message_classes()["Example"]()
    for name, value in record.items():
        feature = example.features.entries.add(key=name).feature
        if isinstance(value, list):
            feature.strings.value.extend(value)
        else:
            values = feature.floats if value.dtype.kind == "f" else feature.ints
            values.SetInParent()
            values.value.extend(value.tolist())
    return bytes(example.SerializeToString())


def parse_tensor(content: bytes) -> np.ndarray | None:
    """The array that `tf.io.serialize_tensor` wrote, or None if `content` is something else."""
    if not content.startswith(b"\x08"):
        return None
    from google.protobuf.message import DecodeError

    try:
        tensor = _message_classes()["Tensor"].FromString(content)
    except DecodeError:
        return None
    if tensor.dtype not in _TENSOR_DTYPES:
        return None
    dtype, shape = np.dtype(_TENSOR_DTYPES[tensor.dtype]), [a.size for a in tensor.shape.axes]
    values = tensor.content
    is_plausible = len(shape) <= 32 and all(size > 0 for size in shape)
    if not is_plausible or len(values) != math.prod(shape) * dtype.itemsize:
        return None
    return np.frombuffer(values, dtype.newbyteorder("<")).reshape(shape)


def _is_header(header: bytes) -> bool:
    return len(header) == HEADER.size and HEADER.unpack(header)[1] == checksum(header[:8])


def _read_body(file: io.BufferedIOBase, header: bytes) -> tuple[bytes, int]:
    if len(header) < HEADER.size:
        raise EOFError("the file ends inside its header")
    if not _is_header(header):
        raise OSError("its header is damaged, or this is not a TFRecord file, plain or gzip")
    length = HEADER.unpack(header)[0]
    if length > MOST_RECORD_BYTES:
        raise OSError(f"it declares {length:,} bytes, and the limit is {MOST_RECORD_BYTES:,}")
    content, footer = file.read(length), file.read(FOOTER.size)
    if len(footer) < FOOTER.size:
        seen = len(content) + len(footer)
        raise EOFError(f"the file ends after {seen:,} of its {length + FOOTER.size:,} bytes")
    return content, FOOTER.unpack(footer)[0]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """Goes by content: TensorFlow does not add .gz to a name, and a length can look like gzip."""
    with path.open("rb") as file:
        start = file.read(HEADER.size)
        file.seek(0)
        if start.startswith(GZIP_MAGIC) and not _is_header(start):
            with gzip.GzipFile(fileobj=file) as unzipped:
                yield unzipped
        else:
            yield file


@functools.cache
def _message_classes() -> dict[str, Any]:
    """In a pool of their own, so that they cannot clash with TensorFlow's in one process."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            label = kinds.LABEL_REPEATED if declared.startswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if (kind := declared.removeprefix("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _MESSAGES}
