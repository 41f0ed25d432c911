"""The environment in which these scripts start programs."""

import os
import runpy
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def environment(programs: Path, scratch: Path) -> dict[str, str]:
    """On the CPU, away from the cloud metadata address and from the user's tpufit cache."""
    runpy.run_path(str(ROOT / "benchmarks" / "offline.py"))
    # The first would leak the checkout in; with the second, every process compiles Keras again.
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if name not in dropped} | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "TPUFIT_CACHE": str(scratch / "cache"),
    }
