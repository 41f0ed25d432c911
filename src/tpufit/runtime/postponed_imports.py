"""Import Keras without the optional packages that take most of that time. They load when used."""

import builtins
import contextlib
import importlib
import importlib.util
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

# Keras's own parts bring scikit-learn and Matplotlib. It wants the others to read sounds, to show
# HTML, to post logs and to save files.
UNUSED_BY_TRAINING = (
    "keras.wrappers",
    "keras.visualization",
    "keras.src.visualization",
    "scipy.io.wavfile",
    "scipy.signal",
    "IPython",
    "requests",
    "h5py",
)


@contextlib.contextmanager
def postponing(modules: Collection[str], *, importer: str) -> Iterator[None]:
    """Where the package `importer` imports one of `modules` in the block, it gets a stand-in.

    `importlib.util.LazyLoader` would put that in `sys.modules`, for all other packages to meet, and
    any import statement or walk over the modules would load it.
    """
    stock = builtins.__import__

    def can_wait(name: str) -> bool:
        is_due = name in modules and name not in sys.modules
        return is_due and importlib.util.find_spec(name.partition(".")[0]) is not None

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level and str((globals or {}).get("__name__")).partition(".")[0] == importer:
            if not fromlist and "." not in name and can_wait(name):
                return _StandIn(name)
            if fromlist and all(can_wait(f"{name}.{part}") for part in fromlist):
                return types.SimpleNamespace(**{p: _StandIn(f"{name}.{p}") for p in fromlist})
        return stock(name, globals, locals, fromlist, level)

    builtins.__import__ = import_
    try:
        yield
    finally:
        builtins.__import__ = stock


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self.__name__), name)

    def __dir__(self) -> list[str]:
        return dir(importlib.import_module(self.__name__))

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)
