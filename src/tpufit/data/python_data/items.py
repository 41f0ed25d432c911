"""Turn one item of a user's source into flat NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tpufit.data.columns import ROLES, Arrays, flatten
from tpufit.errors import TpufitError

_LABEL_KEYS = ("y", "label", "labels", "target", "targets")
_SHAPE_OF_ITEMS = "Give x, (x, y), (x, y, sample_weight), or a dict with the keys x and y."


def to_arrays(item: Any, where: str) -> Arrays:
    """Copies of the item's entries, since a source may fill the same buffer again."""
    leaves: dict[str, Any] = {}
    for role, nest in _by_role(item, where).items():
        leaves |= flatten(nest, role)
    if not any(name.startswith("x") for name in leaves):
        raise TpufitError("bad-data", f"{where} has no input: {item!r:.200}.", _SHAPE_OF_ITEMS)
    return {name: _to_array(leaf, f"{name} of {where}") for name, leaf in sorted(leaves.items())}


def _by_role(item: Any, where: str) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return _roles_of_keys(item)
    is_vector = isinstance(item, list) and all(isinstance(v, int | float | np.number) for v in item)
    if is_vector or not isinstance(item, tuple | list):
        return {"x": item}
    if len(item) > len(ROLES):
        raise TpufitError(
            "bad-data",
            f"{where} has {len(item)} parts.",
            f"{_SHAPE_OF_ITEMS} Several inputs go in x, as in ((a, b), y).",
        )
    return dict(zip(ROLES, item, strict=False))


def _roles_of_keys(item: Mapping[Any, Any]) -> dict[str, Any]:
    """Text, such as a file name, cannot reach a device; a label in text is reported later."""
    labels = [key for key in _LABEL_KEYS if key in item][:1]
    roles = {"y": item[labels[0]]} if labels else {}
    if "sample_weight" in item:
        roles["sample_weight"] = item["sample_weight"]
    if "x" in item:
        return roles | {"x": item["x"]}
    inputs = {
        key: value
        for key, value in item.items()
        if key not in (*labels, "sample_weight") and not _is_text(value)
    }
    return roles | {"x": next(iter(inputs.values())) if len(inputs) == 1 else inputs}


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _is_text(value[0])
    dtype = getattr(value, "dtype", None)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.size > 0 and _is_text(value.flat[0])
    is_text_array = (
        getattr(dtype, "kind", "") in ("S", "U") or getattr(dtype, "name", "") == "string"
    )
    return is_text_array or isinstance(value, str | bytes) or hasattr(value, "__fspath__")


def _to_array(leaf: Any, what: str) -> np.ndarray:
    if hasattr(leaf, "detach"):  # torch
        leaf = leaf.detach().cpu()
        leaf = (leaf.float() if str(leaf.dtype) == "torch.bfloat16" else leaf).numpy()
    elif hasattr(leaf, "to_tensor"):  # tf.RaggedTensor
        leaf = leaf.to_tensor()
    try:
        array = np.asarray(leaf).copy()
    except (ValueError, TypeError) as error:
        raise TpufitError(
            "bad-data",
            f"{what} is not an array: {error}",
            "Pad the rows of a batch to one length, or give single examples for tpufit to pad.",
        ) from error
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TpufitError(
            "bad-data",
            f"{what} is {leaf!r:.100}, which is not made of numbers.",
            "Decode files, tokenise text and turn class names into indices in the source.",
        )
    return array
