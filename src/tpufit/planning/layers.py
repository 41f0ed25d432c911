"""Trace operations, buffers and errors back to the Keras layers that they come from."""

import re
import traceback
from collections.abc import Iterator

import keras

from tpufit.runtime.keras_internals import all_layers


class LayerNames:
    """Reads JAX's scope paths, such as `jit(step)/transpose(jvp(block))/dense/dot_general`."""

    def __init__(self, model: keras.Model) -> None:
        self.names = [layer.name for layer in all_layers(model)[1:]]
        self._known = set(self.names)

    def in_scope(self, scope: str) -> str | None:
        plain = re.sub(r"jit\([^()]*\)|\w+\(|\)", "", scope)
        return "/".join(dict.fromkeys(n for n in plain.split("/") if n in self._known)) or None

    def of_operation(self, name: str) -> str | None:
        # The last part is a primitive, and `add` or `reshape` may also be a layer's name.
        return self.in_scope(name.rpartition("/")[0])


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, then each one that led to it, also where Keras has hidden the link."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def layer_that_raised(error: BaseException) -> str | None:
    """The innermost layer that was running when `error` began."""
    name = None
    for cause in causes(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            layer = frame.f_locals.get("self")
            if isinstance(layer, keras.Layer) and frame.f_code.co_name in ("call", "__call__"):
                name = layer.name
    return name
