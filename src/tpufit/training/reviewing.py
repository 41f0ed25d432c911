"""Fill in a run's notes: its settings at the start, and a review of its mistakes at the end.

Nothing here changes the model, and training outlives a failure.
"""

import contextlib
import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tpufit.columns import Arrays, unflatten, with_roles
from tpufit.console import say
from tpufit.data.combined import fingerprint_alone
from tpufit.data.indexed import IndexedSource
from tpufit.data.mask_windows import Joiner, Windows, extents_of
from tpufit.data.source import Source
from tpufit.job import Job
from tpufit.models.interface import State, to_host, widened
from tpufit.program.program import Program
from tpufit.runs.notes import RunNotes, epochs_in
from tpufit.runs.record import RunRecord
from tpufit.runs.review import (
    MOST_CHATS,
    MOST_MISTAKES,
    Review,
    illustrate,
    review_of,
    review_of_chats,
    spaced,
    wrongness,
)
from tpufit.store.row_digests import known_by_files
from tpufit.training import evaluation
from tpufit.training.hosts import is_first_host
from tpufit.training.prefetch import DeviceBatch
from tpufit.training.scoring import Collector, Reading

_MOST_EXAMPLES = 10_000
_MOST_MASK_PIXELS = 1 << 25
# The report has these elsewhere, or they have no bearing on the result.
_UNLISTED = ("model", "data", "validation", "sharding", "microbatches", "cache", "precision")
_ALWAYS = ("epochs", "batch_size", "seed")
_LONGEST_SETTING = 400


def begin_notes(job: Job, program: Program, run_dir: Path, record: RunRecord) -> RunNotes:
    """A recipe leaves its own choices on its builder, as `settings`."""
    workload, described = program.workload, record.identity["model"]
    chosen = vars(job.model).get("settings", {}) if inspect.isfunction(job.model) else {}
    settings = {"backbone": described.get("class"), **chosen}
    settings |= {
        "parameters": program.model.parameter_count,
        "optimizer": described.get("optimizer"),
        "training_examples": workload.data.examples,
        "validation_examples": workload.validation and _whole(workload.validation).examples,
    }
    if "peak_learning_rate" not in settings:
        # A resumed optimizer no longer tells the rate that it was given.
        earlier = RunNotes.read(run_dir, record.id)
        before = earlier and earlier.settings.get("learning_rate")
        settings["learning_rate"] = program.model.given_learning_rate() or before
    for each in dataclasses.fields(job):
        value = getattr(job, each.name)
        if each.name not in _UNLISTED and (each.name in _ALWAYS or value != each.default):
            settings[each.name] = value
    settings["batch_size"] = workload.batch_size
    plain = {name: _plain(value) for name, value in settings.items() if value is not None}
    notes = RunNotes(run=record.id, settings={n: v for n, v in plain.items() if v != ""})
    if workload.validation is not None:
        notes.validation = fingerprint_alone(whole := _whole(workload.validation))
        with known_by_files():
            notes.validation_by_files = fingerprint_alone(whole)
    _write(notes, run_dir)
    return notes


def finish_notes(
    notes: RunNotes,
    program: Program,
    kept: Callable[[], State],
    run_dir: Path,
    record: RunRecord,
    callbacks: Sequence[Any],
) -> None:
    """Every host calls this, since it evaluates once more, with the `kept` weights."""
    notes.kept_epoch = _kept_epoch(record, callbacks)
    source, data = program.workload.validation, program.workload.data
    try:
        if (data.features or {}).get("kind") == "chat":
            notes.review = _some_chats(data if source is None else source, source is None)
        elif source is None:
            notes.no_review = "With validation data, the report shows what the model gets wrong."
        else:
            notes.review = _review(program, kept(), source, Reading(run_dir, record))
    except Exception as error:  # A user's model and data may raise anything.
        notes.no_review = f"The mistakes are not shown: {error!s:.300}."
    _write(notes, run_dir)


def _some_chats(source: Source, is_training: bool) -> Review | None:
    if not isinstance(source, IndexedSource) or not source.features:
        return None
    rows = source.read(spaced(len(source), MOST_CHATS))
    return review_of_chats(source.features, rows, "training" if is_training else "validation")


def _write(notes: RunNotes, run_dir: Path) -> None:
    try:
        if is_first_host():
            notes.write(run_dir)
    except OSError as error:
        say(f"Warning: the report will lack the settings and the mistakes ({error}).")


def _plain(value: Any) -> Any:
    if isinstance(value, int):  # A recipe's default version carries its whole job.
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, float):
        return float(f"{value:.4g}")
    if isinstance(value, list | tuple):
        value = ", ".join(str(_plain(item)) for item in value)
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not isinstance(value, str) and " at 0x" in text:
        text = getattr(value, "__name__", type(value).__name__)
    if callable(value):
        text = re.sub(r"(\.\d{3})\d+", r"\1", text.replace("keys=('x',), ", ""))
    return " ".join(text.split())[:_LONGEST_SETTING]


def _kept_epoch(record: RunRecord, callbacks: Sequence[Any]) -> int | None:
    """The recipes' callback and Keras's EarlyStopping use the same names, and the last one wins."""
    for callback in reversed(callbacks):
        epoch = getattr(callback, "best_epoch", None)
        if isinstance(epoch, int) and len(getattr(callback, "best_weights", None) or ()):
            return epoch + 1
    return epochs_in(record.history) if record.final_step is None else None


def _whole(validation: Source) -> Source:
    return validation.parent if isinstance(validation, Windows) else validation


def _review(program: Program, state: State, validation: Source, reading: Reading) -> Review:
    window = validation.window if isinstance(validation, Windows) else None
    whole = _whole(validation)
    available, positions = whole.examples, None
    if isinstance(whole, IndexedSource) and len(whole) > _MOST_EXAMPLES:
        whole = whole.subset(positions := spaced(len(whole), _MOST_EXAMPLES))
    indexed = whole if isinstance(whole, IndexedSource) else None
    source = Windows(indexed, window) if indexed and window else whole
    collector = Collector(reading, None, source)
    keeper = _WorstInputs(reading, collector)
    evaluation.evaluate(program, state, source, collect=collector if indexed else keeper)
    if (predicted := collector.result()) is None:
        raise ValueError("that takes one output, and one class, row or mask as the label")
    spec, names = program.workload.data.features, program.workload.data.classes
    if predicted.task == "regression":
        names = (spec or {}).get("targets")
    review = review_of(*predicted, names)
    review.available = available or 0
    rows = [mistake.index for mistake in review.mistakes]
    ids = getattr(whole, "ids", None)
    has_masks = predicted.task == "masks"
    masks = _masks(program, state, indexed, rows, window, reading) if has_masks and indexed else {}
    for row, mistake in zip(rows, review.mistakes, strict=True):
        mistake.index = row if positions is None else int(positions[row])
        mistake.name = ids[row] if ids else f"example {mistake.index}"
        # An input that is no picture after all leaves the rest of the review true.
        with contextlib.suppress(ValueError, TypeError, LookupError):
            if row in masks or not has_masks:
                example = indexed[row] if indexed else keeper.inputs_of(row)
                illustrate(mistake, example, spec, masks.get(row, ()))
    return review


def _masks(
    program: Program,
    state: State,
    source: IndexedSource,
    rows: list[int],
    window: Sequence[int] | None,
    reading: Reading,
) -> dict[int, list[np.ndarray]]:
    """The true and the predicted class of each pixel, for as many of `rows` as memory allows."""
    if "x" not in source.columns:
        return {}
    pixels = extents_of(source)[rows].prod(axis=1).cumsum()
    if not (rows := rows[: int((pixels <= _MOST_MASK_PIXELS).sum())]):
        return {}
    part = Windows(source.subset(rows), window) if window else source.subset(rows)
    labels = unflatten(part.read(range(len(part)), [*with_roles(part.columns, "y")]), "y")
    read = reading(labels, evaluation.predict(program, state, part))
    assert read is not None
    pairs: Iterable[Any] = zip(read.labels, read.predictions, strict=True)
    if isinstance(part, Windows):
        pairs = Joiner(part).completed(read.labels, read.predictions)
    return {row: _class_maps(*pair) for row, pair in zip(rows, pairs, strict=True)}


def _class_maps(labels: np.ndarray, chances: np.ndarray) -> list[np.ndarray]:
    if labels.size == chances.size:  # A mask for each class, or only one.
        stacks = (labels.reshape(chances.shape), chances)
        return [(stack.argmax(-1) + 1) * (stack.max(-1) > 0.5) for stack in stacks]
    return [labels.reshape(chances.shape[:-1]).astype(int), chances.argmax(-1)]


class _WorstInputs:
    """Keeps the inputs of the worst examples so far, where a source cannot be asked for a row."""

    def __init__(self, reading: Reading, collector: Collector) -> None:
        self._reading, self._collector = reading, collector
        self._kept: dict[int, tuple[float, Arrays]] = {}
        self._seen = 0

    def __call__(self, batch: DeviceBatch, outputs: Any) -> None:
        self._collector(batch, outputs)
        first, self._seen = self._seen, self._seen + batch.rows
        arrays = to_host((unflatten(batch.arrays, "y"), outputs))
        read = self._reading(
            *jax.tree.map(lambda a: widened(np.atleast_1d(a)[: batch.rows]), arrays)
        )
        if read is None or read.task == "masks":
            return
        scores = {row: score for row, (score, _) in self._kept.items()}
        scores |= {row: s for row, s in enumerate(wrongness(*read).tolist(), first) if s > 0}
        # Some to spare, for rows that turn out to have no label.
        worst = sorted(scores, key=lambda row: -scores[row])[: 2 * MOST_MISTAKES]
        if new := [row for row in worst if row >= first]:
            inputs = to_host(with_roles(batch.arrays, "x"))
            for row in new:
                example = {name: widened(a[row - first]).copy() for name, a in inputs.items()}
                self._kept[row] = scores[row], example
        self._kept = {row: self._kept[row] for row in worst}

    def inputs_of(self, row: int) -> Arrays:
        return self._kept[row][1]
