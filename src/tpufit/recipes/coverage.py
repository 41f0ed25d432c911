"""Warn when a split leaves a class out of training or out of validation."""

from collections.abc import Sequence

import numpy as np

import tpufit
from tpufit.console import say
from tpufit.recipes.tasks import Task

_MOST_NAMED = 5


def warn_of_missing_classes(
    task: Task, data: "tpufit.Dataset", validation: "tpufit.Dataset"
) -> None:
    if task.kind == "regression":
        return
    trained, scored = _present(task, data), _present(task, validation)
    if untrained := _names(scored - trained, data.classes):
        say(
            f"Warning: every example of {untrained} is in the validation data, so the model cannot "
            "learn to predict that. Add examples, or merge rare classes."
        )
    if unscored := _names(trained - scored, data.classes):
        say(
            f"Warning: the validation data has no example of {unscored}, so its scores and the "
            "choice of the best epoch overlook that. Add examples, or try a --fold that has some."
        )


def _present(task: Task, dataset: "tpufit.Dataset") -> set[int]:
    labels = dataset.read(np.arange(len(dataset)), ["y"])["y"].reshape(len(dataset), -1)
    is_rows = task.one_hot or task.kind == "multilabel"
    return {*map(int, np.flatnonzero(labels.any(axis=0)) if is_rows else np.unique(labels))}


def _names(indices: set[int], classes: Sequence[str] | None) -> str:
    known = dict(enumerate(classes or ()))
    names = [repr(known[i]) if i in known else f"class {i}" for i in sorted(indices)]
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
