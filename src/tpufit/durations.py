"""Lengths of time as people write them."""

import datetime
import math
import re
from numbers import Real

from tpufit.errors import TpufitError

Duration = float | str | datetime.timedelta

_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*(days?|d|hours?|h|minutes?|min|m|seconds?|sec|s|$)\s*")
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}


def parse_duration(name: str, value: Duration) -> float:
    """Seconds, from a number of seconds, a timedelta or text such as "8h" or "1h30m"."""
    seconds = math.nan
    if isinstance(value, datetime.timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = float(value)
    elif isinstance(value, str) and not _PART.sub("", text := value.strip().lower()):
        parts = _PART.findall(text)
        # In "1h30", the 30 could be minutes or seconds.
        if len(parts) == 1 or (parts and parts[-1][1]):
            seconds = sum(float(number) * _UNIT_SECONDS[unit[:1]] for number, unit in parts)
    if not seconds >= 0:
        raise TpufitError(
            "bad-argument",
            f"{name} is {value!r}.",
            'Pass seconds, or text such as "8h" or "1h30m".',
        )
    return seconds
