"""Where the files of a packed dataset are."""

from collections.abc import Callable
from pathlib import Path

from tpufit.files import PathLike

Locate = Callable[[str], Path]


def locator(path: PathLike) -> Locate:
    """A function from a name in the dataset, such as `validation/part-...`, to a local file."""
    return Path(path).absolute().joinpath


def is_local(path: PathLike) -> bool:
    """Whether locating a file is free, so that all can be looked at when the dataset opens."""
    return "://" not in str(path)
