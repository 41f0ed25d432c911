"""How a raw file is refused, and the limits past which it is refused before being decoded."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from tpufit.errors import TpufitError

BAD_FILE = "bad-file"

MOST_PIXELS = 1 << 28
MOST_VOXELS = 1 << 31
MOST_FRAMES = 4096
MOST_TOKENS = 1 << 17
MOST_EXAMPLE_BYTES = (1 << 31) - 1


def bad_file(where: object, problem: str, fix: str = "Replace or remove the file.") -> TpufitError:
    return TpufitError(BAD_FILE, f"{where}: {problem.rstrip('.')}.", fix)


@contextlib.contextmanager
def decoding(where: object, what: str) -> Iterator[None]:
    """Name the file if a decoder fails. On damaged input, decoders raise errors of any type."""
    try:
        yield
    except (TpufitError, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:300]
        raise bad_file(where, f"it cannot be read as {what} ({reason or repr(error)})") from error


@contextlib.contextmanager
def unless_bad() -> Iterator[None]:
    """For a first look at a file: a bad one is reported, or skipped, when it is read in full."""
    try:
        yield
    except TpufitError as error:
        if error.code != BAD_FILE:
            raise


def check_limit(where: object, shape: Sequence[int], limit: int, unit: str) -> None:
    count = math.prod(int(side) for side in shape)
    if count > limit:
        raise bad_file(
            where,
            f"it declares {count:,} {unit}, and the limit is {limit:,}",
            "Cut it into smaller files, or remove it.",
        )
