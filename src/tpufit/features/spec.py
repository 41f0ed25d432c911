"""The feature spec: a JSON description of how a raw file becomes the model's input."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpufit.errors import TpufitError
from tpufit.features.images import IMAGE_SUFFIXES, read_image

FEATURES_VERSION = 1
FeatureSpec = dict[str, Any]


def image_spec(size: Sequence[int] | None) -> FeatureSpec:
    return {"version": FEATURES_VERSION, "kind": "image", "size": list(size) if size else None}


def parse_size(size: str | Sequence[int] | None) -> tuple[int, ...] | None:
    """Read "224x224" or (224, 224)."""
    if size is None:
        return None
    parts = re.split(r"\s*[xX,]\s*", size.strip()) if isinstance(size, str) else list(size)
    if len(parts) != 2 or not all(str(part).isdecimal() and int(part) > 0 for part in parts):
        raise TpufitError("bad-argument", f"size is {size!r}.", "Pass HEIGHTxWIDTH, as in 224x224.")
    return tuple(int(part) for part in parts)


def find_examples(spec: FeatureSpec, folder: Path) -> list[Path]:
    """The raw examples of the spec's kind below `folder`, in sorted order."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def extract(spec: FeatureSpec, path: Path) -> dict[str, np.ndarray]:
    """The input columns of one raw example. `pack` and `predict` both come through here."""
    return {"x": read_image(path, tuple(spec["size"]) if spec["size"] else None)}
