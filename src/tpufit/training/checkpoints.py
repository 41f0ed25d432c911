"""Asynchronous Orbax checkpoints. Arrays are keyed by position, since Keras's names drift."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from tpufit.program.state import State

_KEPT = 2


class Snapshot(NamedTuple):
    """All that resuming needs: the state, JSON `progress`, and the arrays that callbacks hold."""

    state: State
    progress: dict[str, Any]
    callback_arrays: list[np.ndarray]


class Checkpoints:
    """The checkpoints in one folder. One appears whole or not at all."""

    def __init__(self, folder: Path, *, read_only: bool = False, kept: int = _KEPT) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=None if read_only else kept,
            create=not read_only,
            cleanup_tmp_directories=not read_only,
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *exception: object) -> None:
        self._manager.close()

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def save(self, step: int, snapshot: Snapshot) -> None:
        """Copy to the host and return; the files are written in the background."""
        state, progress, callback_arrays = snapshot
        shapes = [[list(array.shape), array.dtype.name] for array in callback_arrays]
        self._save(
            step,
            weights=ocp.args.StandardSave(_keyed(state.weights)),
            training=ocp.args.StandardSave(
                _keyed((state.optimizer, state.metrics, callback_arrays))
            ),
            progress=ocp.args.JsonSave(progress | {"callback_arrays": shapes}),
        )

    def save_weights(self, step: int, weights: Any) -> None:
        if step in self._manager.all_steps():
            self._manager.delete(step)
        self._save(step, weights=ocp.args.StandardSave(_keyed(weights)))

    def restore(self, step: int, abstract_state: State) -> Snapshot:
        """Read each array straight into the shards that `abstract_state` describes."""
        progress = self._restore(step, "progress", ocp.args.JsonRestore())
        arrays = [np.empty(shape, dtype) for shape, dtype in progress.pop("callback_arrays")]
        wanted = (abstract_state.optimizer, abstract_state.metrics, arrays)
        optimizer, metrics, arrays = self._restore_arrays(step, "training", wanted)
        trainable, non_trainable = self.restore_weights(step, abstract_state.weights)
        return Snapshot(State(trainable, non_trainable, optimizer, metrics), progress, arrays)

    def restore_weights(self, step: int, abstract_weights: Any) -> Any:
        return self._restore_arrays(step, "weights", abstract_weights)

    def _save(self, step: int, **items: Any) -> None:
        self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def _restore(self, step: int, item: str, request: Any) -> Any:
        return self._manager.restore(step, args=ocp.args.Composite(**{item: request}))[item]

    def _restore_arrays(self, step: int, item: str, groups: Any) -> Any:
        stored = self._restore(step, item, ocp.args.StandardRestore(_keyed(groups)))

        def find(key: str, wanted: Any) -> Any:
            if key in stored:
                return stored[key]
            empty = np.empty(wanted.shape, wanted.dtype)
            return jax.device_put(empty, wanted.sharding) if hasattr(wanted, "sharding") else empty

        return tuple(
            [find(f"{number}_{position}", wanted) for position, wanted in enumerate(group)]
            for number, group in enumerate(groups)
        )


def _keyed(groups: Any) -> dict[str, Any]:
    # Orbax refuses arrays with no elements.
    return {
        f"{number}_{position}": array
        for number, group in enumerate(groups)
        for position, array in enumerate(group)
        if math.prod(array.shape)
    }
