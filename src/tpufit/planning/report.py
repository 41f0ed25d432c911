"""What `check` returns."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tpufit.diagnosis.findings import Finding
from tpufit.planning import rendering
from tpufit.planning.buffers import LayerBuffer
from tpufit.planning.search import Attempt, Verdict
from tpufit.planning.speed import Speed
from tpufit.program.plan import Plan

_WORST_FIRST = ("cannot_compile", "does_not_fit", "unknown", "fits")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """Whether a job fits one TPU. Print it to read it; sizes are per device.

    Attributes:
        verdict: "fits", "does_not_fit", "cannot_compile" or "unknown".
        plan: The one that fits, or else the one that came closest.
        effort: Where `peak_bytes` comes from: a compile at "low" or "full" effort, or the
            "shapes" alone, which give a lower bound.
        memory: Bytes for "weights", "optimizer", "activations" (None if unknown) and "batches".
    """

    tpu: str
    verdict: Verdict
    limit_bytes: int
    plan: Plan
    peak_bytes: int | None = None
    effort: str | None = None
    memory: dict[str, int | None] | None = None
    largest_buffers: Sequence[LayerBuffer] = ()
    worst_padding: Sequence[LayerBuffer] = ()
    speed: Speed | None = None
    attempts: Sequence[Attempt] = ()
    findings: Sequence[Finding] = ()

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(dataclasses.replace(self, attempts=()))
        attempts = [
            dataclasses.asdict(dataclasses.replace(a, compilation=None)) for a in self.attempts
        ]
        for attempt in attempts:
            del attempt["compilation"]
        return fields | {"attempts": attempts}

    def __repr__(self) -> str:
        return rendering.report_text(self)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The reports of one job on several TPUs, by position. It prints as a table."""

    reports: list[Report]

    @property
    def verdict(self) -> Verdict:
        """The worst of the verdicts."""
        return self._worst().verdict

    def to_json(self) -> dict[str, Any]:
        return self._worst().to_json() | {"reports": [report.to_json() for report in self.reports]}

    def _worst(self) -> Report:
        return min(self.reports, key=lambda report: _WORST_FIRST.index(report.verdict))

    def __getitem__(self, position: int) -> Report:
        return self.reports[position]

    def __iter__(self) -> Iterator[Report]:
        return iter(self.reports)

    def __len__(self) -> int:
        return len(self.reports)

    def __repr__(self) -> str:
        return rendering.comparison_text(self.reports)
