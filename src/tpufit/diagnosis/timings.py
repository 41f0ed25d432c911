"""timings.json: where the time of a run went, one session for each start or restart."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from tpufit.files import damaged, read_manifest, write_atomically

TIMINGS_VERSION = 1
TIMINGS_FILE = "timings.json"

Phase = Literal[
    "startup",
    "compile",
    "steps",
    "batch_callbacks",
    "callbacks",
    "validation",
    "checkpoint",
    "other",
]
SourceKind = Literal["packed", "arrays", "python", "keras"]


@dataclasses.dataclass(slots=True)
class Totals:
    """Running sums. Each `Phase` is seconds of the training thread, and they do not overlap.

    Attributes:
        input_wait: The part of `steps` spent waiting for a batch. Devices may be busy meanwhile.
        source: Seconds that the source took to give `batches` batches.
        transfer: Seconds spent converting those batches and handing them to the devices.
        cpu: Seconds of this process's cores while steps ran.
    """

    startup: float = 0.0
    compile: float = 0.0
    steps: float = 0.0
    batch_callbacks: float = 0.0
    callbacks: float = 0.0
    validation: float = 0.0
    checkpoint: float = 0.0
    other: float = 0.0
    input_wait: float = 0.0
    source: float = 0.0
    transfer: float = 0.0
    cpu: float = 0.0
    batches: float = 0
    step_count: float = 0
    examples: float = 0

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(*(getattr(self, name) - getattr(earlier, name) for name in self.__slots__))


class Compile(NamedTuple):
    name: str
    shapes: str
    seconds: float
    step: int


@dataclasses.dataclass(kw_only=True)
class Session:
    """One call of `fit`.

    Attributes:
        ending: How it ended; still "running" in a session that was killed.
        step_seconds: The median time of a step whose batch was already on idle devices.
        transfer_lag: The median time that such a step then still had to wait for its batch.
        step_flops: The compiler's count for one step on one device, where the peak is known.
        curve: The running mean of the loss within its epoch, as [step, loss].
    """

    started: float = 0.0
    ending: str = "running"
    error: str | None = None
    first_step: int = 0
    last_step: int = 0
    device_kind: str = ""
    devices: int = 1
    hosts: int = 1
    cores: int = 1
    source_kind: SourceKind = "arrays"
    is_augmented: bool = False
    gathering_layers: list[str] = dataclasses.field(default_factory=list)
    checkpoint_every: int | None = None
    totals: Totals = dataclasses.field(default_factory=Totals)
    last_epoch: Totals | None = None
    step_seconds: float | None = None
    transfer_lag: float = 0.0
    step_flops: float | None = None
    batch_bytes: int = 0
    slowest_batch: float = 0.0
    saves: int = 0
    slowest_save: float = 0.0
    compiles: list[Compile] = dataclasses.field(default_factory=list)
    memory: dict[str, int] = dataclasses.field(default_factory=dict)
    curve: list[list[float]] = dataclasses.field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        session = cls(**fields)
        session.totals = _totals(fields["totals"])
        session.last_epoch = fields["last_epoch"] and _totals(fields["last_epoch"])
        session.compiles = [Compile(a, b, float(c), int(d)) for a, b, c, d in fields["compiles"]]
        session.curve = [[float(step), float(loss)] for step, loss in fields["curve"]]
        session.memory = {name: int(size) for name, size in fields["memory"].items()}
        for field in dataclasses.fields(cls):
            value, default = getattr(session, field.name), getattr(cls, field.name, None)
            wanted = float if field.name in ("step_seconds", "step_flops") and value else None
            wanted = wanted or (type(default) if default is not None else None)
            if wanted and not isinstance(value, int | float if wanted is float else wanted):
                raise TypeError(f"{field.name} is {value!r}")
        return session


def _totals(fields: dict[str, Any]) -> Totals:
    return Totals(**{name: float(value) for name, value in fields.items()})


def read_sessions(run_dir: Path, run_id: str) -> list[Session]:
    """The sessions of the run `run_id`, oldest first; none if it was never timed."""
    path = run_dir / TIMINGS_FILE
    if not path.exists():
        return []
    stored = read_manifest(path, "timings", TIMINGS_VERSION, "Delete it; training is unaffected.")
    try:
        sessions = [Session.from_json(fields) for fields in stored["sessions"]]
        return sessions if stored["run"] == run_id else []
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise damaged("timings", path, repr(error)) from error


def write_sessions(run_dir: Path, run_id: str, sessions: list[Session]) -> None:
    stored = {
        "format": "tpufit-timings",
        "version": TIMINGS_VERSION,
        "run": run_id,
        "sessions": [_to_json(session) for session in sessions],
    }
    write_atomically(run_dir / TIMINGS_FILE, json.dumps(stored).encode() + b"\n")


def _to_json(session: Session) -> dict[str, Any]:
    return {
        name: dataclasses.asdict(value) if isinstance(value, Totals) else value
        for name, value in vars(session).items()
    }
