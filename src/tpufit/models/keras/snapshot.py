"""Store a model with the user's own code, and without its weights or optimizer.

A Keras config rebuilds neither a class that the reading process has not defined nor one whose
constructor takes what JSON cannot hold. A snapshot is a pickle of the objects themselves, so it
holds for one minor version of Python and one version of Keras, and reading it runs its code.
"""

import collections
import io
import operator
import pickle
import sys
import types
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras.src.ops.node import Node
from keras.src.utils.backend_utils import DynamicBackend

from tpufit.models.interface import REDUCED_PRECISIONS
from tpufit.user_code import own_modules_by_value

# These refer to each other in long chains, and Keras pickles some by saving a whole model. Each
# is written empty first and filled in afterwards, which also keeps the recursion shallow.
_PARTS = (
    keras.Operation,
    keras.Variable,
    keras.KerasTensor,
    keras.DTypePolicy,
    keras.Metric,
    keras.Loss,
    Node,
)
_FOR_TRAINING = (keras.Optimizer, keras.callbacks.Callback, jax.core.Tracer)
_COMPILED_ATTRIBUTES = (
    "_compile_config",
    "_compile_loss",
    "_jax_state",
    "loss",
    "predict_function",
    "test_function",
    "train_function",
)


def snapshot_versions() -> dict[str, str]:
    return {"python": "{}.{}".format(*sys.version_info), "keras": keras.__version__}


def write_snapshot(model: keras.Model) -> bytes:
    try:
        with own_modules_by_value():
            return _pickled(model)
    except (pickle.PicklingError, TypeError, RecursionError):
        # Something else in those modules is in the way. They will have to be importable.
        return _pickled(model)


def read_snapshot(content: bytes) -> keras.Model:
    """The model in float32, with zeros for weights."""
    unpickler = pickle.Unpickler(io.BytesIO(content))
    model = unpickler.load()
    while (entry := unpickler.load()) is not None:
        part, attributes = entry
        for name, value in attributes.items():
            is_reduced = isinstance(value, str) and value in REDUCED_PRECISIONS
            vars(part)[name] = "float32" if is_reduced else value
        if isinstance(part, keras.Variable):
            part._value = np.zeros(part.shape, part.dtype)
    return model


def _pickled(model: keras.Model) -> bytes:
    content = io.BytesIO()
    pickler = _Pickler(content)
    pickler.dump(model)
    while pickler.unfilled:
        part = pickler.unfilled.popleft()
        pickler.dump((part, _attributes(part)))
    pickler.dump(None)
    return content.getvalue()


def _attributes(part: Any) -> dict[str, Any]:
    attributes = dict(vars(part))
    if isinstance(part, keras.Variable):
        attributes |= {"_value": None, "_layout": None, "_initializer": None}
        attributes.pop("_deferred_source", None)
    if isinstance(part, keras.Model):
        attributes |= {name: None for name in _COMPILED_ATTRIBUTES if name in attributes}
        attributes["compiled"] = False
    return attributes


def _is_stock_lambda(value: Any) -> bool:
    """One of Keras's that is nothing but its code."""
    return (
        isinstance(value, types.FunctionType)
        and value.__name__ == "<lambda>"
        and value.__module__ == keras.Layer.__module__
        and not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    )


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.unfilled: collections.deque[Any] = collections.deque()
        self._lambdas: dict[types.CodeType, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _PARTS):
            self.unfilled.append(value)
            return object.__new__, (type(value),)
        if isinstance(value, _FOR_TRAINING) or (
            isinstance(value, jax.Array) and value.is_deleted()
        ):
            return type(None), ()
        if isinstance(value, jax.Array):
            is_reduced = value.dtype.name in REDUCED_PRECISIONS
            return jnp.asarray, (np.asarray(value, "float32" if is_reduced else None),)
        is_stock = _is_stock_lambda(value)
        if is_stock and (first := self._lambdas.setdefault(value.__code__, value)) is not value:
            # Each layer has its own copies, and for each cloudpickle would search `sys.modules`.
            return operator.getitem, ((first,), 0)
        if isinstance(value, DynamicBackend):
            # Every preprocessing layer has one, and it recurses for ever until it is constructed.
            return DynamicBackend, ()
        if type(value).__module__.startswith("keras."):
            # Its containers track what is added to them, which needs the filled-in layer.
            for plain in (list, collections.OrderedDict, dict, set):
                if isinstance(value, plain):
                    return plain, (plain(value),)
        reduced = super().reducer_override(value)
        if isinstance(reduced, tuple) and reduced[0].__name__ == "_make_skeleton_class":
            # With its tracking id, a class read in this process would overwrite the user's own.
            arguments = (*reduced[1][:4], None, *reduced[1][5:])
            return (reduced[0], arguments, *reduced[2:])
        return reduced
