"""The JSON file that describes a packed dataset. Nothing in it is trusted before it is checked."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import xxhash

from tpufit.files import damaged, read_manifest
from tpufit.store.encodings import Encoding

MANIFEST_FILE = "dataset.json"
SHARD_NAME = re.compile(r"part-\d{5,}-[0-9a-f]{16}\.arrow")
SPLIT_NAME = re.compile(r"\w[\w-]*")
DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", np.dtype(ml_dtypes.bfloat16).name}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
MOST_AXES = 16

# Only a dataset with a table's columns is written as version 2.
_DATASET_VERSION = 2

Manifest = dict[str, Any]


class Skipped(NamedTuple):
    name: str
    reason: str


def digest(content: Any) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(text.encode())


def sealed(content: Manifest) -> Manifest:
    """`content` as it reads back from JSON, with its format, version and checksum."""
    has_table = isinstance(features := content.get("features"), dict) and "table" in features
    header = {"format": "tpufit-dataset", "version": _DATASET_VERSION if has_table else 1}
    body = json.loads(json.dumps(header | content))
    body.pop("checksum", None)
    return {**body, "checksum": digest(body)}


def read_sealed(path: Path, fix: str = "") -> Manifest:
    manifest = read_manifest(path, "dataset", _DATASET_VERSION, fix)
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    if manifest.get("checksum") != digest(body):
        raise damaged("dataset", path, "its content does not match its checksum")
    return manifest


def read_dataset_manifest(path: Path, fix: str) -> Manifest:
    manifest = read_sealed(path, fix)
    try:
        _check_part(manifest)
        for name, part in manifest["splits"].items():
            _require(SPLIT_NAME.fullmatch(name) and part["splits"] == {}, "a split")
            _check_part(part)
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise damaged("dataset", path, f"an entry is missing or wrong ({error})") from error
    return manifest


def fits_shape(shape: Any, declared: Any) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(want in (-1, size) for size, want in pairs)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _is_count(value: object, least: int = 0) -> bool:
    return type(value) is int and least <= value < 2**60


def _are_strings(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _check_part(part: Manifest) -> None:
    _require(isinstance(part["features"], dict | None), "features")
    _require(part["classes"] is None or _are_strings(part["classes"]), "classes")
    _require(isinstance(part["skipped"], list), "skipped")
    _require(all(_are_strings(pair) and len(pair) == 2 for pair in part["skipped"]), "skipped")
    _require(_is_count(part["block_bytes"], 1) and part["block_bytes"] <= 1 << 26, "block_bytes")
    _require(part["columns"] and part["shards"], "no columns or no shards")
    for name, column in part["columns"].items():
        shape = column["shape"]
        _require(column["dtype"] in DTYPES, f"the dtype of {name}")
        _require(isinstance(shape, list) and len(shape) <= MOST_AXES, f"the shape of {name}")
        _require(all(_is_count(size, -1) and size for size in shape), f"the shape of {name}")
    for shard in part["shards"]:
        _require(SHARD_NAME.fullmatch(shard["file"]), "a shard's name")
        _require(_is_count(shard["rows"], 1) and _is_count(shard["bytes"], 1), "a shard's size")
        blocks = -(-shard["bytes"] // part["block_bytes"])
        _require(_are_strings(shard["xxh3"]) and len(shard["xxh3"]) == blocks, "the checksums")
        _require(re.fullmatch("[0-9a-f]+", shard.get("digest", "0")), "a shard's digest")
        _require(shard["columns"].keys() == part["columns"].keys(), "a shard's columns")
        _require((shard["ids"] is None) == (part["shards"][0]["ids"] is None), "the ids")
        if shard["ids"] is not None:
            _check_span(shard, shard["ids"]["at"], 0)
            _check_span(shard, shard["ids"]["offsets_at"], 8 * (shard["rows"] + 1))
        for name, column in part["columns"].items():
            is_image = part["shards"][0]["columns"][name]["stored"] == "image"
            _require((shard["columns"][name]["stored"] == "image") == is_image, f"{name}'s type")
            _check_layout(shard, shard["columns"][name], column)


def _check_layout(shard: Manifest, layout: Manifest, column: Manifest) -> None:
    shape, rows = column["shape"], shard["rows"]
    if layout["stored"] == "image":
        _require(column["dtype"] == "uint8" and shape[2:] == [3], "an image's shape")
    else:
        encoding = _checked_encoding(column["dtype"], layout)
    if "shape" in layout:
        _require(layout["stored"] != "image" and isinstance(layout["shape"], list), "a layout")
        _require(all(_is_count(size, 1) for size in layout["shape"]), "a shard's shape")
        _require(fits_shape(layout["shape"], shape), "a shard's shape")
        _check_span(shard, layout["at"], rows * encoding.row_bytes(math.prod(layout["shape"])))
    else:
        _require(layout["stored"] == "image" or -1 in shape, "a layout")
        _check_span(shard, layout["at"], 0)
        _check_span(shard, layout["offsets_at"], 8 * (rows + 1))
        _check_span(shard, layout["shapes_at"], 8 * rows * len(shape))


def _checked_encoding(dtype: str, layout: Manifest) -> Encoding:
    encoding = Encoding.from_json(dtype, layout)
    if encoding.stored == "bit":
        low, high = layout["pair"]
        _require({type(low), type(high)} <= {int, float}, "the pair of a bit column")
        with np.errstate(all="raise"):
            _require(np.array([low, high], dtype).tolist() == [low, high], "the pair's values")
        return encoding
    _require(encoding.stored in DTYPES and type(encoding.offset) is int, "a stored type")
    stored, original = np.dtype(encoding.stored), np.dtype(dtype)
    _require(encoding.is_plain or stored.itemsize < original.itemsize, "a stored type")
    if encoding.offset:
        limits = np.iinfo(original)
        _require(stored.kind == "u" and limits.min <= encoding.offset <= limits.max, "an offset")
    return encoding


def _check_span(shard: Manifest, start: Any, size: int) -> None:
    _require(_is_count(start) and start + size <= shard["bytes"], "a position outside its shard")
