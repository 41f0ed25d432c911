"""A jitted function whose compiles are explicit, so that they can be shown and counted."""

import contextlib
import contextvars
import functools
import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from tpufit.columns import Column
from tpufit.models.building import explaining_mismatch
from tpufit.runtime.collector import collecting_seldom

CompileWatcher = Callable[[str, str], contextlib.AbstractContextManager[None]]


def unwatched(name: str, shapes: str) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


class SharedCompiles:
    """Lets runs in turn use the executables of the one before, where their programs are the same.

    Attributes:
        reused, compiled: How many of its programs the latest run found here, and did not.
    """

    def __init__(self) -> None:
        self._latest: dict[Any, Any] = {}
        self._earlier: dict[Any, Any] = {}
        self.reused = self.compiled = 0

    @contextlib.contextmanager
    def next_run(self) -> Iterator[None]:
        self._earlier, self._latest = self._latest, {}
        self.reused = self.compiled = 0
        token = _shared.set(self)
        try:
            yield
        finally:
            _shared.reset(token)

    def executable(self, lowered: Any) -> Any:
        text = lowered.as_text()
        if "callback" in text:  # The text does not say which Python function that calls.
            self.compiled += 1
            return lowered.compile()
        key = (hashlib.sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree)
        is_known = key in self._earlier
        self._latest[key] = self._earlier[key] if is_known else lowered.compile()
        self.reused, self.compiled = self.reused + is_known, self.compiled + (not is_known)
        return self._latest[key]


_shared = contextvars.ContextVar[SharedCompiles | None]("shared_compiles", default=None)


def _compiled(lowered: Any) -> Any:
    shared = _shared.get()
    return shared.executable(lowered) if shared else lowered.compile()


def _key(batch: dict[str, Any], static: tuple[Any, ...]) -> tuple[Any, ...]:
    return *[(name, batch[name].shape, batch[name].dtype) for name in sorted(batch)], *static


class CompiledStep:
    """Calls `function(carried, batch, *static)`, compiling once for each shape of `batch`."""

    def __init__(self, name: str, function: Any, watcher: CompileWatcher, **options: Any) -> None:
        self.name, self.jitted, self._watcher = name, jax.jit(function, **options), watcher
        self._function, self._options = function, options
        self.out_shardings = options.get("out_shardings")
        self.executables: dict[Any, Any] = {}
        self._begun: dict[Any, Future[Any]] = {}

    def forget(self) -> None:
        """Trace again at the next call. JAX would find the old trace for the same function."""
        self.jitted = jax.jit(functools.partial(self._function), **self._options)
        self.executables.clear()
        self._begun.clear()

    def __call__(self, carried: Any, batch: dict[str, Any], *static: Any) -> Any:
        return self.executable(carried, batch, *static)(carried, batch)

    def executable(self, carried: Any, batch: dict[str, Any], *static: Any) -> Any:
        """Compile ahead of the first call, for which the arguments' shapes are enough."""
        key = _key(batch, static)
        if key not in self.executables:
            with self.compiling(batch), self.explaining(batch):
                begun = self._begun.pop(key, None)
                self.executables[key] = (
                    begun.result() if begun else _compiled(self._lowered(carried, batch, *static))
                )
        return self.executables[key]

    def begin_compiling(self, carried: Any, batch: dict[str, Any], *static: Any) -> None:
        """Trace now, and leave the compiler, which needs no interpreter lock, to another thread."""
        key = _key(batch, static)
        if key not in self.executables and key not in self._begun:
            lowered = self._lowered(carried, batch, *static)
            thread = ThreadPoolExecutor(1, "tpufit-compile")
            self._begun[key] = thread.submit(contextvars.copy_context().run, _compiled, lowered)
            thread.shutdown(wait=False)

    @collecting_seldom()
    def _lowered(self, *arguments: Any) -> Any:
        return self.jitted.lower(*arguments)

    def compiling(self, batch: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        shapes = ", ".join(f"{n}: {a.dtype}{list(a.shape)}" for n, a in batch.items())
        return self._watcher(self.name, shapes)

    def explaining(self, batch: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        columns = {name: Column(a.shape[1:], a.dtype.name) for name, a in batch.items()}
        return explaining_mismatch("examples", columns)


class Call(NamedTuple):
    """A step with the shapes and shardings of the arguments that training will give it."""

    step: CompiledStep
    carried: Any
    batch: dict[str, Any]
    static: tuple[Any, ...] = ()

    def trace(self) -> Any:
        return self.step.jitted.trace(self.carried, self.batch, *self.static)
