"""Raw examples to the rows that are stored, a few at a time. This runs in the workers."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tpufit.data.encoded_images import EncodedImage
from tpufit.errors import TpufitError
from tpufit.features.array_files import ArrayRow, open_stack
from tpufit.features.bad_files import (
    BAD_FILE,
    MOST_EXAMPLE_BYTES,
    bad_file,
    check_limit,
    decoding,
)
from tpufit.features.images import decode_image
from tpufit.features.kinds import kind_module
from tpufit.features.spec import FeatureSpec, extract_rows

JPEG_QUALITY = 95


class Rows(NamedTuple):
    """Rows of each column and, for each row, which of the task's examples it came from."""

    columns: dict[str, Any]
    origins: list[int]


class Failure(NamedTuple):
    origin: int
    error: TpufitError


def extract_task(spec: FeatureSpec, store: str, raws: Sequence[Any]) -> list[Rows | Failure]:
    """The rows of `raws` in order, with a failure in the place of each bad one."""
    module = kind_module(spec["kind"])
    if hasattr(module, "extract_many") and not isinstance(raws[0], Path):
        return [Rows(module.extract_many(spec, raws), list(range(len(raws))))]
    if isinstance(raws[0], ArrayRow):
        open_stack(raws[0].path, raws[0].key)  # Damage here is not one example's, to be skipped.
    results: list[Rows | Failure] = []
    for origin, raw in enumerate(raws):
        try:
            columns = _stored_rows(spec, store, raw)
            results.append(Rows(columns, [origin] * len(columns["x"])))
        except TpufitError as error:
            if error.code != BAD_FILE:
                raise
            results.append(Failure(origin, error))
    return _joined(results)


def _stored_rows(spec: FeatureSpec, store: str, raw: Any) -> dict[str, Any]:
    if store == "original":
        with decoding(raw, "an image"):
            check_limit(raw, [raw.stat().st_size], MOST_EXAMPLE_BYTES, "bytes")
            content = raw.read_bytes()
        # Decoded in full, so that a damaged file shows now and not in the middle of training.
        return {"x": [EncodedImage(content, decode_image(content, None, raw).shape)]}
    columns = extract_rows(spec, raw)
    x = columns["x"]
    if store == "jpeg":
        encoded = io.BytesIO()
        with decoding(raw, "an image that JPEG can hold"):
            Image.fromarray(x[0]).save(encoded, "JPEG", quality=JPEG_QUALITY)
        return {"x": [EncodedImage(encoded.getvalue(), x.shape[1:])]}
    check_limit(raw, [x[:1].nbytes], MOST_EXAMPLE_BYTES, "bytes")
    if spec.get("channel_count") not in (None, x.shape[-1]):
        raise bad_file(
            raw, f"it has {x.shape[-1]} channels, but the first volume has {spec['channel_count']}"
        )
    return columns


def _joined(results: list[Rows | Failure]) -> list[Rows | Failure]:
    """One piece instead of many where the shapes allow, since each costs the writer a call."""
    pieces = [result for result in results if isinstance(result, Rows)]
    if len(pieces) < max(2, len(results)):
        return results
    origins = [origin for piece in pieces for origin in piece.origins]
    if isinstance(pieces[0].columns["x"], list):
        return [Rows({"x": [piece.columns["x"][0] for piece in pieces]}, origins)]
    forms = {tuple((n, a.shape[1:]) for n, a in piece.columns.items()) for piece in pieces}
    if len(forms) > 1:
        return results
    names = pieces[0].columns
    return [Rows({n: np.concatenate([p.columns[n] for p in pieces]) for n in names}, origins)]
