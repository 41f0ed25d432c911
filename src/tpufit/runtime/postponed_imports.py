"""Import Keras without the optional packages that take most of that time. They load when used."""

import contextlib
import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any

# Keras's own parts bring scikit-learn and Matplotlib. It wants the others to read sounds, to show
# HTML and to post logs.
UNUSED_BY_TRAINING = (
    "keras.wrappers",
    "keras.visualization",
    "keras.src.visualization",
    "scipy.signal",
    "IPython",
    "requests",
)


@contextlib.contextmanager
def postponing(*names: str) -> Iterator[None]:
    """Whatever imports one of these modules inside the block gets it at its first use.

    Unlike `importlib.util.LazyLoader`, this leaves nothing in `sys.modules`, where each import
    statement and each walk over the modules would load it.
    """
    stand_ins = [
        _StandIn(name)
        for name in names
        if name not in sys.modules and importlib.util.find_spec(name.partition(".")[0])
    ]
    sys.modules.update({stand_in.__name__: stand_in for stand_in in stand_ins})
    try:
        yield
    finally:
        for stand_in in stand_ins:
            _withdraw(stand_in)


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(_real(self), name)

    def __dir__(self) -> list[str]:
        return dir(_real(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


def _real(stand_in: _StandIn) -> types.ModuleType:
    _withdraw(stand_in)
    return importlib.import_module(stand_in.__name__)


def _withdraw(stand_in: _StandIn) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
