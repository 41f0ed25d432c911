"""End a run with the weights of its best epoch."""

import math
from typing import Any

import keras
import numpy as np
from jax.experimental import multihost_utils

from tpufit.console import say


class KeepBestEpoch(keras.callbacks.Callback):
    """Keeps the epoch with the highest `metric`; a tie, or no metric, goes by `val_loss`.

    All that it remembers is plain data, which `fit` stores with each checkpoint.
    """

    def __init__(self, metric: str | None) -> None:
        super().__init__()
        self.metric = metric
        self.on_train_begin()

    def on_train_begin(self, logs: Any = None) -> None:
        self.best = (-math.inf, -math.inf)
        self.best_epoch: int | None = None
        self.best_weights: list[np.ndarray] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if "val_loss" not in logs:
            return
        standing = (float(logs[self.metric]) if self.metric else 0.0, -float(logs["val_loss"]))
        if all(map(math.isfinite, standing)) and standing > self.best:
            self.best, self.best_epoch = standing, epoch
            self.best_weights = [_on_host(weight.value) for weight in self.model.weights]

    def on_train_end(self, logs: Any = None) -> None:
        if self.best_epoch is None:
            return
        self.model.set_weights(self.best_weights)
        score = f"{self.metric} {self.best[0]:.4f}, " if self.metric else ""
        say(f"Keeping epoch {self.best_epoch + 1}: {score}val_loss {-self.best[1]:.4f}")


def _on_host(value: Any) -> np.ndarray:
    """A copy, since the next step reuses the device's buffer."""
    if value.is_fully_addressable or value.is_fully_replicated:
        return np.array(value)
    return np.array(multihost_utils.process_allgather(value, tiled=True))
