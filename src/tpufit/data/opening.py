"""Turn whatever a user passes as data into a `Source`."""

import os
from typing import Any

from tpufit.data.arrays import ArraySource, from_array_data, is_array_data
from tpufit.data.dataset import Dataset
from tpufit.data.source import Source
from tpufit.errors import TpufitError


def open_source(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return Dataset(data)
    if is_array_data(data):
        return from_array_data(data)
    raise TpufitError(
        "bad-data",
        f"The data is a {type(data).__name__}.",
        "Pass a packed dataset, its path, or arrays as (x, y).",
    )


def open_inputs(x: Any) -> Source:
    """Like `open_source`, but a tuple or list is several inputs and not `(x, y)`."""
    return ArraySource(x) if isinstance(x, list) or is_array_data(x) else open_source(x)
