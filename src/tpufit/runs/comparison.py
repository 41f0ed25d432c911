"""Runs and folders of folds, side by side, from their small files alone."""

import math
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tpufit.console import format_seconds
from tpufit.errors import TpufitError, printable
from tpufit.files import PathLike, listed_paths
from tpufit.runs.folds import CV_FILE, CrossValidation, FoldsFolder
from tpufit.runs.notes import RunNotes, epochs_in, scores_at, spelt
from tpufit.runs.record import RUN_FILE, RunRecord
from tpufit.runs.timings import read_sessions, total_breakdown
from tpufit.storage import mirrors

_LOWER_IS_BETTER = re.compile(r"loss|error|entropy|(^|_)(r?mse|mae|mape|msle)($|_)")
_HIGHER_IS_BETTER = re.compile(r"accuracy|auc|f1|kappa|map@|dice|iou|precision|recall|match|r2")
_WIDEST_CELL = 36
_GAP = "   "


@dataclass(kw_only=True)
class Entry:
    """One run, or one cross-validation.

    Attributes:
        kept_epoch: Counted from 1. None where it is not known, and the scores are the last epoch's.
        scores: Of the kept epoch. For folds their mean, but the metric is that out of fold.
        validation: The same text for entries that were scored on the same examples.
        seconds: Over all starts, and all folds.
    """

    path: str
    kind: str
    status: str
    epochs: int
    kept_epoch: int | None = None
    scores: dict[str, float]
    metric: str | None = None
    higher_is_better: bool | None = None
    fold_scores: list[float] = field(default_factory=list)
    fold_epochs: list[int | None] = field(default_factory=list)
    validation: str | None
    seconds: float
    settings: dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. Print it for a table.

    Example:
        comparison = tpufit.compare(["run"])
        print(comparison, comparison.runs[0].scores)
    """

    runs: list[Entry]

    def __repr__(self) -> str:
        scores, settings = (
            dict.fromkeys(name for run in self.runs for name in getattr(run, part))
            for part in ("scores", "settings")
        )
        values = {n: [spelt(run.settings.get(n, "-")) for run in self.runs] for n in settings}
        differing = {n: v for n, v in values.items() if len(set(v)) > 1 or len(self.runs) == 1}
        rows = {
            "status": [run.status for run in self.runs],
            "kept epoch": [*map(_kept, self.runs)],
            **{name: self._marked(name) for name in scores},
            "by fold": [_spread(run) for run in self.runs],
            "time": [format_seconds(run.seconds) if run.seconds else "-" for run in self.runs],
            **{name.replace("_", " "): _telling(cells) for name, cells in differing.items()},
        }
        shown = [[name, *cells] for name, cells in rows.items() if set(cells) != {"-"}]
        table = _aligned([["", *(run.path for run in self.runs)], *shown])
        same = [
            f"{n.replace('_', ' ')} {v[0]:.60}" for n, v in values.items() if n not in differing
        ]
        return "\n".join([*table, *self._remarks(), *[f"Alike: {'; '.join(same)}"] * bool(same)])

    def _to_json(self) -> dict[str, Any]:
        return {"runs": [*map(asdict, self.runs)], "same_validation": self._are_comparable()}

    def _are_comparable(self) -> bool:
        return len({run.validation for run in self.runs}) == 1

    def _marked(self, name: str) -> list[str]:
        scores = [run.scores.get(name) for run in self.runs]
        known = [score for score in scores if score is not None and math.isfinite(score)]
        stated = (r.higher_is_better for r in self.runs if f"val_{r.metric}" == name)
        is_higher = next(stated, _direction_of(name))
        best = None
        if is_higher is not None and len(set(known)) > 1:
            best = max(known) if is_higher else min(known)
        return ["-" if s is None else _digits(s) + " *" * (s == best) for s in scores]

    def _remarks(self) -> Iterator[str]:
        if len(self.runs) > 1:
            yield "* marks the best."
        if not self._are_comparable():
            yield (
                "Their validation data differs, in its examples or in their size, so a gap in "
                "score may be the data's."
            )
        if any(run.kind == "run" and run.kept_epoch is None for run in self.runs):
            yield "Where no kept epoch is known, the scores are those of the last."
        if any(run.kind == "folds" for run in self.runs):
            yield "For folds, their own metric is out of fold, and other scores are the mean."


def compare(runs: Sequence[PathLike]) -> Comparison:
    """The scores, kept epochs and settings of runs and of folders of folds. JAX is not loaded.

    Example:
        print(tpufit.compare(["run"]))
    """
    aliases: dict[str, str] = {}
    return Comparison([_entry(path, aliases) for path in listed_paths("runs", runs)])


def _entry(path: str, aliases: dict[str, str]) -> Entry:
    return (_of_folds if FoldsFolder(path).has(CV_FILE) else _of_run)(path, aliases)


def _first_met(fingerprints: Sequence[str | None], aliases: dict[str, str]) -> str | None:
    """One text for data with several `fingerprints`, any of which an earlier run may have had."""
    if not (own := [each for each in fingerprints if each]):
        return None
    first = next((aliases[each] for each in own if each in aliases), own[0])
    aliases.update(dict.fromkeys(own, first))
    return first


def _of_run(path: str, aliases: dict[str, str]) -> Entry:
    with mirrors.mirrored(path, must_exist=True) as folder:
        record = RunRecord.read(folder)
        notes = RunNotes.read(folder, record.id)
        try:
            seconds = sum(total_breakdown(read_sessions(folder, record.id)).values())
        except TpufitError:
            seconds = 0.0  # The scores are worth showing without the timings.
    identity, epochs = record.identity, epochs_in(record.history)
    kept = epochs if record.status == "finished" and record.final_step is None else None
    kept = notes.kept_epoch if notes else kept
    released = {"batch_size": identity.get("batch size"), "seed": identity.get("seed")}
    validation = (identity.get("validation data") or {}).get("content")
    fingerprints = [validation]
    if notes:
        fingerprints = [notes.validation or validation, notes.validation_by_files]
    return Entry(
        path=path,
        kind="run",
        status=record.status,
        epochs=epochs,
        kept_epoch=kept,
        scores=scores_at(record.history, kept or epochs),
        validation=_first_met(fingerprints, aliases),
        seconds=seconds,
        settings=(notes.settings if notes else released) | {"precision": record.precision},
    )


def _of_folds(path: str, aliases: dict[str, str]) -> Entry:
    record, folder = CrossValidation.read(path), FoldsFolder(path)
    started = [number for number in record.folds if folder.has(f"fold{number}/{RUN_FILE}")]
    runs = [_of_run(folder.fold(number), aliases) for number in started]
    finished = [run for run in runs if run.status == "finished"]
    names = dict.fromkeys(name for run in finished for name in run.scores)
    scores = {n: float(np.mean([run.scores.get(n, math.nan) for run in finished])) for n in names}
    if record.oof_score is not None:
        scores[f"val_{record.metric}"] = record.oof_score
    settings = runs[0].settings if runs else {}
    total = len(record.folds)
    return Entry(
        path=path,
        kind="folds",
        status=f"{total} folds" if record.finished else f"{len(finished)} of {total} folds",
        epochs=max((run.epochs for run in runs), default=0),
        scores=scores,
        metric=record.metric,
        higher_is_better=record.higher_is_better,
        fold_scores=record.fold_scores,
        fold_epochs=[run.kept_epoch for run in finished],
        validation=" ".join(str(run.validation) for run in runs),
        seconds=sum(run.seconds for run in runs),
        settings={name: value for name, value in settings.items() if name != "fold"},
    )


def _direction_of(name: str) -> bool | None:
    """Whether higher is better, as far as a name tells."""
    if _LOWER_IS_BETTER.search(name):
        return False
    return True if _HIGHER_IS_BETTER.search(name) else None


def _digits(score: float) -> str:
    return f"{score:.4g}" if 0 < abs(score) < 0.01 else f"{score:.4f}"


def _kept(run: Entry) -> str:
    epochs = run.fold_epochs or [run.kept_epoch]
    return f"{', '.join(str(epoch or '-') for epoch in epochs)} of {run.epochs}"


def _spread(run: Entry) -> str:
    scores = run.fold_scores
    return f"{run.metric} {np.mean(scores):.4f} ± {np.std(scores):.4f}" if scores else "-"


def _telling(cells: list[str]) -> list[str]:
    """Long values are cut. Their ends differ more often, as those of paths and hub names do."""
    half = _WIDEST_CELL // 2
    return [c if len(c) <= _WIDEST_CELL else f"{c[: half - 7]}...{c[-half - 4 :]}" for c in cells]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """As many runs beside each other as fit the terminal, and the rest below."""
    titles, *columns = ([printable(cell) for cell in column] for column in zip(*rows, strict=True))
    room, blocks = shutil.get_terminal_size((160, 24)).columns, [[titles]]
    for column in columns:
        widths = (max(map(len, each)) + len(_GAP) for each in (*blocks[-1], column))
        if len(blocks[-1]) > 1 and sum(widths) > room:
            blocks.append([titles])
        blocks[-1].append(column)
    for block in blocks:
        padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in block)
        yield from (_GAP.join(cells).rstrip() for cells in zip(*padded, strict=True))
        yield ""
