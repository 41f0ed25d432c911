"""The kinds of raw data. Each is a module, imported only when a spec names it.

A kind's module has `find(spec, path)`, `extract(spec, raw)` and `requirements(spec)`. It may add:

- `extract_many(spec, raws)`, where a batch is quicker than its examples one by one;
- `SEVERAL_ROWS = True`, where `extract` gives the rows of one record along a leading axis;
- `recognises(path)` and `make_spec(path, *, tokenizer, length)`, for files that hold their own
  labels, which `pack` then takes as they are.
"""

import importlib
from types import ModuleType

from tpufit.errors import TpufitError

KINDS = {
    "image": "tpufit.features.images",
    "volume": "tpufit.features.volumes",
    "video": "tpufit.features.videos",
    "text": "tpufit.features.text",
    "question_answering": "tpufit.features.question_answering",
    "array": "tpufit.features.plain_arrays",
}


def kind_module(kind: str) -> ModuleType:
    if kind not in KINDS:
        raise TpufitError(
            "format-too-new",
            f"The data is of the kind {kind!r}; this tpufit reads {', '.join(KINDS)}.",
            "Upgrade tpufit.",
        )
    return importlib.import_module(KINDS[kind])
