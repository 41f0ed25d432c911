"""A jitted function whose compiles are explicit, so that they can be shown and counted."""

import contextlib
from collections.abc import Callable
from typing import Any

CompileWatcher = Callable[[str, str], contextlib.AbstractContextManager[None]]


def unwatched(name: str, shapes: str) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


class CompiledStep:
    """Calls `jitted(carried, batch, *static)`, compiling once for each shape of `batch`."""

    def __init__(self, name: str, jitted: Any, watcher: CompileWatcher) -> None:
        self.name, self.jitted, self._watcher = name, jitted, watcher
        self.executables: dict[Any, Any] = {}

    def __call__(self, carried: Any, batch: dict[str, Any], *static: Any) -> Any:
        key = (*[(name, array.shape, array.dtype) for name, array in batch.items()], *static)
        if key not in self.executables:
            shapes = ", ".join(f"{n}: {a.dtype}{list(a.shape)}" for n, a in batch.items())
            with self._watcher(self.name, shapes):
                self.executables[key] = self.jitted.lower(carried, batch, *static).compile()
        return self.executables[key](carried, batch)
