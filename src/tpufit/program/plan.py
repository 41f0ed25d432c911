"""How a job is laid out on its devices."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Plan:
    """Weights copied ("data") or split ("fsdp"), parts per batch, and rematerialisation."""

    sharding: Literal["data", "fsdp"] = "data"
    microbatches: int = 1
    remat: bool = False
