"""Tell the user's own source files from those of Python and installed packages."""

import sysconfig
from pathlib import Path

_LIBRARIES = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))


def is_library(file: str) -> bool:
    """`file` need not exist: a notebook's cells have made-up names, and are the user's."""
    path = Path(file)
    is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_installed or any(map(path.is_relative_to, _LIBRARIES))
