"""Split the time of a session between the devices and what kept them waiting.

Dispatch is asynchronous: while the host waits for a batch, the devices may still be working on
earlier ones. A wait therefore counts only as far as the steps' own time leaves room for it.
"""

import dataclasses

from tpufit.diagnosis.timings import Session, Totals
from tpufit.hardware.catalogue import generation_of


@dataclasses.dataclass(frozen=True)
class Pace:
    """The arithmetic on `totals`, which cover `session` or one epoch of it."""

    session: Session
    totals: Totals

    @classmethod
    def of(cls, session: Session) -> "Pace":
        return cls(session, session.totals)

    @property
    def is_measured(self) -> bool:
        return bool(self.session.step_seconds) and self.totals.step_count > 0 and self.stepping > 0

    @property
    def stepping(self) -> float:
        """Seconds in the loop of steps, without compiles and checkpoints."""
        return self.totals.steps + self.totals.batch_callbacks

    @property
    def working(self) -> float:
        """Seconds of the recurring work, which leaves out start-up and compiles."""
        totals = self.totals
        return self.stepping + totals.callbacks + totals.validation + totals.checkpoint

    @property
    def step_seconds(self) -> float:
        """A sampled step includes its dispatch, so the loop's own pace may be the better bound."""
        return self.device / max(self.totals.step_count, 1)

    @property
    def device(self) -> float:
        return min(self.totals.step_count * (self.session.step_seconds or 0), self.stepping)

    @property
    def starved(self) -> float:
        waited = self.totals.input_wait + self.totals.step_count * self.session.transfer_lag
        return min(waited, self.stepping - self.device)

    @property
    def starved_share(self) -> float:
        return self.starved / self.stepping if self.stepping else 0.0

    @property
    def in_callbacks(self) -> float:
        unexplained = self.stepping - self.device - self.starved
        return self.totals.callbacks + min(self.totals.batch_callbacks, unexplained)

    @property
    def source_seconds(self) -> float:
        """For one batch. A source that works ahead on threads looks faster than it could stay."""
        return self.totals.source / max(self.totals.batches, 1)

    @property
    def transfer_seconds(self) -> float:
        return self.totals.transfer / max(self.totals.batches, 1) + self.session.transfer_lag

    def rate(self, seconds_a_batch: float) -> float:
        """Examples a second."""
        rows = self.totals.examples / max(self.totals.step_count, 1)
        return rows / max(seconds_a_batch, 1e-9)

    @property
    def flop_utilisation(self) -> float | None:
        """The share of the chips' bfloat16 peak that the step reaches while it runs."""
        generation = generation_of(self.session.device_kind)
        if not (generation and self.session.step_flops and self.is_measured):
            return None
        return self.session.step_flops / self.step_seconds / generation.flops

    def breakdown(self) -> dict[str, float]:
        """Seconds by activity. They add up to the time of the session."""
        totals, source, transfer = self.totals, self.source_seconds, self.transfer_seconds
        for_transfer = self.starved * transfer / (source + transfer) if transfer else 0.0
        explained = self.device + self.starved + self.in_callbacks - totals.callbacks
        return {
            "device": self.device,
            "input_wait": self.starved - for_transfer,
            "transfer": for_transfer,
            "compile": totals.compile,
            "validation": totals.validation,
            "checkpoint": totals.checkpoint,
            "callbacks": self.in_callbacks,
            "startup": totals.startup,
            "other": totals.other + max(self.stepping - explained, 0.0),
        }


ACTIVITIES = {
    "device": "Training steps",
    "input_wait": "Waiting for input",
    "transfer": "Waiting for transfer",
    "compile": "Compiling",
    "validation": "Validation",
    "checkpoint": "Checkpoints",
    "callbacks": "Callbacks",
    "startup": "Starting up",
    "other": "Other host work",
}


def total_breakdown(sessions: list[Session]) -> dict[str, float]:
    parts = [Pace.of(session).breakdown() for session in sessions]
    return {activity: sum(part[activity] for part in parts) for activity in ACTIVITIES}


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.2g} ms"
