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
    """

    code: str
    message: str
    fix: str = ""
    severity: Severity = "warning"

    @property
    def is_problem(self) -> bool:
        return self.severity != "note"

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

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
