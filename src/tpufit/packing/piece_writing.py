"""Write a dataset in pieces, each of which a worker reads, decodes and stores by itself."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tpufit.console import Progress, say
from tpufit.errors import TpufitError
from tpufit.features.bad_files import BAD_FILE
from tpufit.findings import counted
from tpufit.packing.cluster import Errand, Workers
from tpufit.packing.stretches import Stretch
from tpufit.store.manifest import Manifest, Skipped
from tpufit.store.pieces import Assembly, Piece, PieceWriter
from tpufit.store.writer import SHARD_BYTES

# Enough to keep a hundred cores busy, unless that makes pieces too small to be worth a file.
_USUAL_PIECES = 256
_LEAST_PIECE_BYTES = 16 << 20
# Room for labels, and for files that are larger than the mean.
_MOST_PIECE_BYTES = 0.8 * SHARD_BYTES


class Share(NamedTuple):
    """The work for one piece, and its number of `examples` if that is known beforehand."""

    split: str
    fill: Callable[[PieceWriter], None]
    examples: int | None = None


def piece_bytes(total_bytes: int) -> int:
    return int(min(max(total_bytes / _USUAL_PIECES, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES))


def group_stretches(
    stretches: Sequence[Stretch], read_bytes: int, stored_bytes: int
) -> list[list[Stretch]]:
    """By the bytes of one example and not by the cluster, so that any other can continue."""
    total = sum(len(stretch.examples) for stretch in stretches)
    examples = max(total / _USUAL_PIECES, _LEAST_PIECE_BYTES / max(read_bytes, stored_bytes, 1))
    examples = min(examples, _MOST_PIECE_BYTES / max(stored_bytes, 1))
    step = max(1, math.floor(examples / len(stretches[0].examples)))
    splits = [list(each) for _, each in itertools.groupby(stretches, lambda one: one.split)]
    return [each[at : at + step] for each in splits for at in range(0, len(each), step)]


def say_if_changed(unfinished: Mapping[str, bool], key: str) -> None:
    if unfinished and key not in unfinished:
        say("The files or the options have changed since a pack was cut short, so it starts again.")


def write_pieces(
    shares: Sequence[Share],
    assembly: Assembly,
    workers: Workers,
    progress: Progress,
    *,
    ragged: bool,
    skip_bad: bool,
    refusal: Callable[[TpufitError], TpufitError] = lambda error: error,
) -> list[Skipped]:
    """Have each share stored and hand it to `assembly`. Returns what was skipped."""
    pieces = [Piece(assembly.place, n, share.split, ragged) for n, share in enumerate(shares)]
    if finished := assembly.place.finished():
        say(f"Continuing after {finished:,} of {counted(pieces, 'shard')}, which are verified.")
    elif assembly.has_journal:
        say("A cluster cannot continue what one machine began, so the pack starts again.")
    tasks = (
        functools.partial(_store, piece, Errand(share.fill))
        for piece, share in zip(pieces, shares, strict=True)
    )
    receipts: dict[int, Manifest] = {}
    with contextlib.closing(workers.run(tasks)) as results:
        for number, receipt in results:
            if receipt["skipped"] and not skip_bad:
                raise refusal(TpufitError(BAD_FILE, receipt["skipped"][0][1]))
            receipts[number] = receipt
            progress.advance(shares[number].examples or sum(s["rows"] for s in receipt["shards"]))
    assembly.receipts = [(piece, receipts[piece.number]) for piece in pieces]
    return [Skipped(*pair) for _, receipt in assembly.receipts for pair in receipt["skipped"]]


def _store(piece: Piece, fill: Errand[None]) -> Manifest:
    if receipt := piece.receipt():
        return receipt
    with piece.writing() as (writer, receipt):
        fill(writer)
    return receipt
