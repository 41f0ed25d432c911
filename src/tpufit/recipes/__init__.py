"""Ready jobs, written against the public API so that they can be copied and changed.

Example:
    job = tpufit.recipes.recipe_for("packed", backbone="EfficientNetB3", fold=0)
    tpufit.fit(job, "runs/fold0")
"""

import importlib
import os
from typing import Any

import tpufit
from tpufit.errors import TpufitError

__all__ = ["recipe_for"]

_RECIPE_OF_KIND = {
    "image": "photos",
    "volume": "volumes",
    "video": "video",
    "text": "text",
    "question_answering": "question_answering",
}
_MOST_CHANNELS = 4


def recipe_for(dataset: "tpufit.Dataset | str | os.PathLike[str]", **options: Any) -> "tpufit.Job":
    """The job for a packed dataset's kind of data.

    The options are `backbone`, `weights`, `epochs`, `batch_size`, `learning_rate` and `fold`.
    """
    from tpufit.runtime.setup import select_jax_backend

    opened = tpufit.Dataset(dataset) if isinstance(dataset, str | os.PathLike) else dataset
    name = _RECIPE_OF_KIND.get((opened.features or {}).get("kind", "")) or _by_shape(opened)
    select_jax_backend()  # Each recipe imports Keras.
    job: tpufit.Job = getattr(importlib.import_module(f"{__name__}.{name}"), name)(
        opened, **options
    )
    return job


def _by_shape(dataset: "tpufit.Dataset") -> str:
    inputs = {name: c for name, c in dataset.columns.items() if name.partition("/")[0] == "x"}
    if inputs and all(len(column.shape) <= 1 for column in inputs.values()):
        return "table"
    shape = inputs["x"].shape if "x" in inputs else ()
    if len(shape) == 2 or (len(shape) == 3 and 0 < shape[-1] <= _MOST_CHANNELS):
        return "photos"
    if len(shape) in (3, 4):
        return "volumes"
    raise TpufitError(
        "no-recipe",
        f"No recipe takes the inputs { ({name: str(c) for name, c in inputs.items()}) }.",
        "Write a Job with your own model, and pass it as file.py:job.",
    )
