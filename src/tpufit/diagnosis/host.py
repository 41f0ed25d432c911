"""What /proc, /sys and the environment say about this machine. Everything here only reads."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tpufit.hardware.detection import tpu_chips

LOCK_FILE = "tmp/libtpu_lockfile"

_TPU_DEVICE = re.compile(r"/dev/(?:accel|vfio/)\d+")


class Holder(NamedTuple):
    """A process that has a chip open. An ancestor is the notebook or shell that started this."""

    pid: int
    command: str
    is_ancestor: bool


@dataclasses.dataclass(frozen=True)
class Host:
    """The machine whose file system begins at `root`."""

    root: Path = Path("/")
    environment: Mapping[str, str] = dataclasses.field(default_factory=lambda: os.environ)

    def chips(self) -> list[str]:
        return tpu_chips(self.root / "sys/bus/pci/devices")

    def service(self) -> str | None:
        """Kaggle comes first: its image is built on Colab's, and keeps those variables."""
        names = self.environment.keys()
        if names & {"KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_URL_BASE"} or self._exists("kaggle/working"):
            return "Kaggle"
        if any(name.startswith("COLAB_") for name in names):
            return "Colab"
        if "Google" in self._read("sys/class/dmi/id/product_name"):
            return "Google Cloud"
        return None

    def holders(self) -> tuple[list[Holder], int]:
        """The processes that hold a chip, and how many others could not be looked into."""
        holders, hidden, ancestors = [], 0, self._ancestors()
        for process in (self.root / "proc").glob("[0-9]*"):
            try:
                targets = [_target(link) for link in (process / "fd").iterdir()]
            except PermissionError:
                hidden += 1
            except OSError:
                continue  # It has just ended.
            else:
                if any(_TPU_DEVICE.fullmatch(target) for target in targets):
                    pid = int(process.name)
                    command = self._read(f"proc/{pid}/cmdline") or self._read(f"proc/{pid}/comm")
                    words = " ".join(command.replace("\0", " ").split())
                    holders.append(Holder(pid, words[:120], pid in ancestors))
        return sorted(holders), hidden

    def has_lock_file(self) -> bool:
        return self._exists(LOCK_FILE)

    def memory(self) -> tuple[int, int] | None:
        """Total and available bytes, within this container's limit."""
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", self._read("proc/meminfo")))
        if not sizes.keys() >= {"MemTotal", "MemAvailable"}:
            return None
        total, available = (int(sizes[name]) * 1024 for name in ("MemTotal", "MemAvailable"))
        for name in ("memory.max", "memory/memory.limit_in_bytes"):
            if (limit := self._read(f"sys/fs/cgroup/{name}")).isdecimal():
                total = min(total, int(limit))
        return total, min(available, total)

    def keras_backend(self) -> tuple[str, str]:
        """The backend that `import keras` would take, and what decides that."""
        if backend := self.environment.get("KERAS_BACKEND"):
            return backend, "KERAS_BACKEND"
        home = self.environment.get("KERAS_HOME") or f"{self.environment.get('HOME', '')}/.keras"
        with contextlib.suppress(ValueError, KeyError, TypeError):
            settings = json.loads(self._read(f"{home}/keras.json".lstrip("/")))
            return str(settings["backend"]), f"{home}/keras.json"
        return "tensorflow", "the default"

    def _ancestors(self) -> set[int]:
        found, pid = set(), os.getpid()
        while pid > 0 and pid not in found:
            found.add(pid)
            parent = re.search(r"^PPid:\s*(\d+)", self._read(f"proc/{pid}/status"), re.MULTILINE)
            pid = int(parent[1]) if parent else 0
        return found

    def _exists(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def _read(self, name: str) -> str:
        try:
            return (self.root / name).read_text(errors="replace").strip()
        except OSError:
            return ""


def _target(link: Path) -> str:
    try:
        return str(link.readlink())
    except PermissionError:
        raise
    except OSError:
        return ""  # It has just been closed.
