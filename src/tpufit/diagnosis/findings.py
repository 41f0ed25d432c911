"""A finding: what was seen, how much it matters and what to do about it."""

import dataclasses
import textwrap
from collections.abc import Iterable
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]

_RANKS = {"error": 0, "warning": 1, "note": 2}


@dataclasses.dataclass(frozen=True)
class Finding:
    """One conclusion, with its evidence.

    Attributes:
        code: The stable name of the kind, such as `input-bound`.
        message: What was seen, with the numbers or the text that show it.
        fix: What to do next; commands and code stand on lines of their own, ready to paste.
        severity: An error stops the work, a warning slows it, a note explains something normal.
        cell: Where in a notebook, counting every cell from 1.
        line: Where in the cell, script or log.
    """

    code: str
    message: str
    fix: str = ""
    severity: Severity = "warning"
    cell: int | None = None
    line: int | None = None

    @property
    def is_problem(self) -> bool:
        return self.severity != "note"

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        # Nothing is wrapped, so that commands survive a copy.
        first, *rest = self.message.splitlines() or [""]
        body = "\n".join([*rest, f"Fix: {self.fix}"] if self.fix else rest)
        heading = f"{self.severity.capitalize()} ({self.code}): {first}"
        return f"{heading}\n{textwrap.indent(body, '  ')}".rstrip()


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _RANKS[finding.severity])


def render(findings: Iterable[Finding]) -> str:
    """The findings as plain text, the worst first."""
    return "\n\n".join(map(str, worst_first(findings)))


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """All that `tpufit doctor` has to say about one subject.

    Attributes:
        kind: What was examined: machine, run, dataset, notebook, script or log.
        summary: The conclusion in a sentence or two, for when there is no problem to lead with.
        details: Labelled lines of evidence, for people.
        facts: The measurements, for programs.
        is_conclusive: False where a lack of findings does not show health.
    """

    kind: str
    findings: list[Finding]
    summary: str
    details: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_conclusive: bool = True

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in worst_first(self.findings) if finding.is_problem]

    @property
    def verdict(self) -> str:
        """The code of the worst problem, or else `healthy` or `unknown`."""
        if self.problems:
            return self.problems[0].code
        return "healthy" if self.is_conclusive else "unknown"

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "verdict": self.verdict,
            "summary": self.headline,
            "findings": [finding.to_json() for finding in worst_first(self.findings)],
            "facts": self.facts,
        }

    @property
    def headline(self) -> str:
        if not self.problems:
            return self.summary
        codes = dict.fromkeys(finding.code for finding in self.problems)
        return f"{counted(len(codes), 'problem')}: {', '.join(codes)}."

    def __str__(self) -> str:
        width = max((len(label) for label, _ in self.details), default=0)
        table = "\n".join(f"{label:{width}}  {text}" for label, text in self.details)
        return "\n\n".join(filter(None, [self.headline, render(self.findings), table]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
