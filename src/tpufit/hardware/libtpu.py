"""Whether the installed libtpu is the one that jax pins. Any other may crash the process."""

import fnmatch
import re
from dataclasses import dataclass
from importlib import metadata
from typing import Self


@dataclass(frozen=True)
class Pair:
    """The installed versions (None if absent), and the libtpu that jax pins, as in "0.0.23.*"."""

    jax: str | None
    libtpu: str | None
    pinned: str | None

    @classmethod
    def installed(cls) -> Self:
        """Read the packages' metadata, importing neither."""
        jax = _version("jax")
        requirements = "\n".join(metadata.requires("jax") or []) if jax else ""
        pin = re.search(r"^libtpu\s*==\s*([\w.*]+)", requirements, re.MULTILINE)
        return cls(jax, _version("libtpu") or _version("libtpu-nightly"), pin[1] if pin else None)

    @property
    def is_mismatched(self) -> bool:
        if self.libtpu is None or self.pinned is None:
            return False
        return self.libtpu != self.pinned.removesuffix(".*") and not fnmatch.fnmatchcase(
            self.libtpu, self.pinned
        )

    @property
    def install_command(self) -> str:
        """Installs the pinned libtpu and leaves jax as it is."""
        return f'pip install "jax[tpu]=={self.jax}"' if self.jax else 'pip install "jax[tpu]"'


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
