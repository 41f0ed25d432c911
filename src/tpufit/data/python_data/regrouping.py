"""Cut a stream of chunks of any sizes into groups of one size."""

from collections.abc import Iterable, Iterator

from tpufit.data.columns import Arrays
from tpufit.data.python_data.schema import rows_of

Group = list[Arrays]


def regroup(
    chunks: Iterable[Arrays], size: int, *, skip: int = 0, look_ahead: bool = False
) -> Iterator[tuple[Group, bool]]:
    """Groups of `size` rows after the first `skip` rows, and whether each is known to be the last.

    Only the last can be short. With `look_ahead`, a full group waits for one more row, so that
    the last is always known.
    """
    group: Group = []
    room = size
    for chunk in chunks:
        rows = rows_of(chunk)
        start = min(skip, rows)
        skip -= start
        while start < rows:
            if room == 0:
                yield group, False
                group, room = [], size
            count = min(room, rows - start)
            group.append({name: array[start : start + count] for name, array in chunk.items()})
            start, room = start + count, room - count
        if room == 0 and not look_ahead:
            yield group, False
            group, room = [], size
    if group:
        yield group, True
