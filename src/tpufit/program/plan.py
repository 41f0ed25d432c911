"""How a job is laid out on its devices."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Plan:
    """Weights copied ("data") or split ("fsdp"), parts per batch, and rematerialisation."""

    sharding: Literal["data", "fsdp"] = "data"
    microbatches: int = 1
    remat: bool = False

    def __str__(self) -> str:
        parts = ["data parallel" if self.sharding == "data" else "fsdp"]
        parts += [f"{self.microbatches} microbatches"] if self.microbatches > 1 else []
        return ", ".join([*parts, "rematerialised"] if self.remat else parts)
