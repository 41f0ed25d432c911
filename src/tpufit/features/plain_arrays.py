"""Rows of a NumPy file that are neither images nor volumes, and are kept as they are."""

from pathlib import Path

import numpy as np

from tpufit.features.array_files import ArrayRow, rows_to_predict
from tpufit.features.listing import ARRAY_SUFFIXES, list_files
from tpufit.features.spec import Example, FeatureSpec


def find(spec: FeatureSpec, path: Path) -> list[Example]:
    return [row for file in list_files(path, ARRAY_SUFFIXES) for row in rows_to_predict(file)]


def extract(spec: FeatureSpec, raw: ArrayRow) -> dict[str, np.ndarray]:
    return {"x": raw.read()}


def requirements(spec: FeatureSpec) -> list[str]:
    return []
