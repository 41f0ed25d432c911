"""Score a model by a metric of whole arrays, from the outputs that its evaluation computes."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tpufit.columns import flatten, unflatten
from tpufit.console import say
from tpufit.data.arrays import ArraySource
from tpufit.data.mask_windows import Joiner, Windows
from tpufit.errors import TpufitError, option
from tpufit.inference.bundle import activated
from tpufit.models.interface import State, to_host, widened
from tpufit.models.stored import read_model
from tpufit.program.program import Program
from tpufit.runs.record import RunRecord
from tpufit.scores import Metric, dice_of_each
from tpufit.storage import mirrors
from tpufit.training import evaluation
from tpufit.training.heads import describe_heads
from tpufit.training.hosts import from_every_host
from tpufit.training.prefetch import DeviceBatch


class Predicted(NamedTuple):
    """Labels, and probabilities or numbers. `task` is a key of `scores.TASK_WORDS`."""

    task: str
    labels: np.ndarray
    predictions: np.ndarray


class Reading:
    """Tells what a run's outputs mean, as its bundle will."""

    def __init__(self, run_dir: Path, record: RunRecord) -> None:
        from_every_host(0)  # The first host has described the model.
        mirrors.pull(run_dir)
        self._record, self._losses = record, read_model(run_dir).losses

    def __call__(self, labels: Any, outputs: Any) -> Predicted | None:
        """None unless there is one array of each, for a row or a mask of every example."""
        named, truths = flatten(outputs, "outputs"), jax.tree.leaves(labels)
        is_span = (self._record.features or {}).get("task") == "span"
        if len(named) != 1 or len(truths) != 1 or is_span:
            return None
        (values,), truth = named.values(), widened(truths[0])
        (head,) = describe_heads(self._record, self._losses, named).values()
        is_mask = sum(side > 1 for side in truth.shape[1:]) > 1
        if is_mask and head.task == "regression":
            return None
        if not is_mask and sum(side > 1 for side in values.shape[1:]) > 1:
            return None
        if not is_mask:
            values = values.reshape(len(values), -1)
            truth = truth.reshape(len(truth), *[-1] * (truth.size > len(truth)))
        elif values.shape == truth.shape and head.task == "classes":
            values = values[..., None]
        values = activated(head, values, axis=-1)
        if not is_mask and head.task == "classes" and values.shape[1] == 1:
            values = np.hstack([1 - values, values])
        return Predicted("masks" if is_mask else head.task, truth, values)


class Collector:
    """Gathers an evaluation's labels and outputs. Masks leave only each example's score.

    Args:
        metric: Scores a mask; by default Dice does.
        source: What is evaluated. If that is windows, their examples are scored whole.
    """

    def __init__(self, reading: Reading, metric: Metric | None, source: Any = None) -> None:
        self._reading, self._metric = reading, metric
        self._joiner = Joiner(source) if isinstance(source, Windows) else None
        self._waiting: deque[tuple[Any, int]] = deque()
        self._rows: list[tuple[Any, Any]] = []
        self._mask_scores: list[np.ndarray] = []
        self._is_readable = True

    def __call__(self, batch: DeviceBatch, outputs: Any) -> None:
        if self._is_readable:
            self._waiting.append(((unflatten(batch.arrays, "y"), outputs), batch.rows))
        # One batch behind, so that the devices are at work meanwhile.
        if len(self._waiting) > 1:
            self._take()

    def result(self) -> Predicted | None:
        while self._waiting:
            self._take()
        # Outputs for each position of a sequence come in the lengths of their buckets.
        shapes = {tuple(a.shape[1:] for a in jax.tree.leaves(pair)) for pair in self._rows}
        if not self._is_readable or len(shapes) > 1:
            return None
        if self._mask_scores:
            scores = np.concatenate(self._mask_scores)
            return Predicted("masks", np.zeros((len(scores), 0)), scores[:, None])
        return self._reading(*jax.tree.map(lambda *parts: np.concatenate(parts), *self._rows))

    def _take(self) -> None:
        arrays, rows = self._waiting.popleft()
        pair = jax.tree.map(lambda a: widened(np.atleast_1d(a)[:rows]), to_host(arrays))
        if (read := self._reading(*pair)) is None:
            self._is_readable = False
        elif read.task != "masks":
            self._rows.append(pair)
        elif self._joiner is None:
            self._score_masks(read.labels, read.predictions)
        else:
            for labels, predictions in self._joiner.completed(read.labels, read.predictions):
                self._score_masks(labels[None], predictions[None])

    def _score_masks(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        if self._metric is None or not self._metric.is_own:
            self._mask_scores.append(dice_of_each(labels, predictions))
        else:
            each = zip(labels[:, None], predictions[:, None], strict=True)
            self._mask_scores.append(np.array([self._metric(*one) for one in each]))


def score_of(predicted: Predicted, metric: Metric) -> float:
    """Of what a `Collector` gathered."""
    metric.require_task(predicted.task)
    if predicted.task == "masks":
        return float(predicted.predictions.mean())
    return metric(predicted.labels, predicted.predictions, predicted.task)


class EpochScorer:
    """Adds a job's `metric` to the results of each validation."""

    def __init__(self, program: Program, reading: Reading, metric: Metric) -> None:
        self._program, self._reading, self._metric = program, reading, metric

    def rehearse(self, state: State) -> None:
        """A metric that does not suit the task should not wait for the end of the first epoch."""
        assert self._program.workload.validation is not None
        first = self._program.workload.validation.first(self._program.evaluation_rows)
        outputs = evaluation.predict(self._program, state, ArraySource.of_inputs(first))
        read = self._required(self._reading(unflatten(first, "y"), outputs))
        # A user's function may need more examples than these.
        if not self._metric.is_own:
            self._metric(read.labels, read.predictions, read.task)
        classes = self._program.workload.data.classes or ()
        if self._metric.spec == "kappa" and not all(name[:1].isdigit() for name in classes):
            say(
                f"Warning: kappa takes the classes for grades in the order {list(classes)!s:.200}. "
                "If that is not their order, number the labels and pack again."
            )

    def scored(self, evaluate: Callable[[Collector], dict[str, Any]]) -> dict[str, Any]:
        collector = Collector(self._reading, self._metric, self._program.workload.validation)
        results = evaluate(collector)
        score = score_of(self._required(collector.result()), self._metric)
        return results | {self._metric.name: score}

    def _required(self, predicted: Predicted | None) -> Predicted:
        if predicted is None:
            raise TpufitError(
                "bad-argument",
                f"{self._metric.name} needs one output and one label for each example: a class, "
                "tags, numbers or a mask.",
                f"Leave out {option('metric')}. The model's own metrics are still reported.",
            )
        return predicted
