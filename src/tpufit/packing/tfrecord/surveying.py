"""The first pass over TFRecords, which verifies them and sees what their features hold."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from tpufit.console import Progress
from tpufit.errors import TpufitError, option
from tpufit.features.tfrecord.layout import Layout, RecordSurvey, as_id
from tpufit.features.tfrecord.wire_format import Record, parse_example
from tpufit.packing.cluster import Errand, Workers
from tpufit.packing.parts import PackReport
from tpufit.packing.sense import Training
from tpufit.packing.tfrecord.spans import Span

_ID_OR_LABEL = re.compile(r"(id|name|key)$|label|target|class|category|^y$", re.IGNORECASE)
_LONGEST_ID = 1024


class Survey(RecordSurvey):
    """Also keeps the training records' ids and labels, for the test of sense."""

    def __init__(self, label: str | None) -> None:
        super().__init__()
        self._label = label
        self._values: defaultdict[str, list[str]] = defaultdict(list)
        self.last_error: TpufitError | None = None

    def add(self, record: Record, split: str) -> None:
        super().add(record, split)
        for name, value in () if split else record.items():
            is_kept = len(value) == 1 and (name == self._label or _is_id_or_label(name))
            if is_kept and (not isinstance(value, list) or len(value[0]) <= _LONGEST_ID):
                self._values[name].append(as_id(value))

    def join(self, later: "Survey") -> None:
        """Become what this survey would be, had it gone on through the records of `later`."""
        self.first, self.last_error = self.first or later.first, later.last_error or self.last_error
        self.records.update(later.records)
        for name, seen in later.features.items():
            self.features[name].join(seen)
        for name, values in later._values.items():
            self._values[name] += values

    def training(self, layout: Layout) -> Training:
        ids = self._values[layout.id_feature or ""] or [""] * self.records[""]
        field = layout.splits[""].get("y")
        if field is None or field.encoding == "tensor" or field.shape not in ((), (1,)):
            return Training(ids, None, None, None, ())
        names, y = np.unique(self._values[field.features[0]], return_inverse=True)
        task = "classes" if layout.classes else "regression"
        return Training(ids, y, task, names.tolist(), ())


def survey_records(
    groups: Sequence[Sequence[Span]],
    label: str | None,
    skip_bad: bool,
    report: PackReport,
    workers: Workers | None,
) -> Survey:
    with Progress("Checking", None, "records") as progress:
        if workers is None:
            spans = [span for group in groups for span in group]
            survey = _survey(spans, label, skip_bad, progress.advance)
        else:
            survey = Survey(label)
            tasks = (Errand(functools.partial(_survey, g, label, skip_bad)) for g in groups)
            for each in workers.run_in_order(tasks):
                survey.join(each)
                progress.advance(each.records.total())
    error = survey.last_error
    if not survey.records[""]:
        seen = error.message if error else f"{groups[0][0].shard.path} is empty."
        raise TpufitError(
            "no-examples", f"There is no record to train on. {seen}", "Check the files."
        )
    if error:
        report.notes.append(f"Bad records need {option('skip_bad', True)}: {error.message}")
    return survey


def _survey(
    spans: Sequence[Span],
    label: str | None,
    skip_bad: bool,
    advance: Callable[[], object] = lambda: None,
) -> Survey:
    survey = Survey(label)
    for span in spans:
        for raw in span.read():
            try:
                if isinstance(raw, TpufitError):
                    raise raw
                survey.add(parse_example(raw.content, raw.where), span.shard.split)
            except TpufitError as error:
                if not skip_bad:
                    raise
                survey.last_error = error  # Skipped records are listed when they are met again.
            advance()
    return survey


@functools.lru_cache(maxsize=4096)
def _is_id_or_label(name: str) -> bool:
    return bool(_ID_OR_LABEL.search(name))
