"""Runs of records: cut from the files, read, and decoded into examples."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tpufit.console import Progress
from tpufit.errors import TpufitError
from tpufit.features.images import decode_image
from tpufit.features.tfrecord.layout import Layout
from tpufit.features.tfrecord.wire_format import parse_example, place, read_records, record_starts
from tpufit.packing.cluster import Errand, Workers
from tpufit.packing.piece_writing import piece_bytes
from tpufit.packing.tfrecord.description import Shard
from tpufit.packing.workers import stored_file
from tpufit.store.pieces import PieceWriter
from tpufit.store.writer import DatasetWriter


class Raw(NamedTuple):
    where: str
    content: bytes


class Span(NamedTuple):
    """The records of a file from number `first`, which is at the byte `offset`, to `stop`.

    Attributes:
        bytes: What they take in the file or, if that is more, in a dataset.
    """

    shard: Shard
    first: int = 0
    offset: int = 0
    stop: int | None = None
    bytes: int = 0

    def read(self) -> Iterator[Raw | TpufitError]:
        """In the file's order, so that a count of them says where a stopped pack goes on."""
        faults: list[TpufitError] = []
        path, expected = self.shard.path, self.shard.records
        for number, content in read_records(
            path, faults.append, expected, self.first, self.offset, self.stop
        ):
            yield from faults
            faults.clear()
            yield Raw(place(path, number), content)
        yield from faults


class Decoder(NamedTuple):
    """Images stay the files that they are, unless they get a `size`."""

    layout: Layout
    size: Sequence[int] | None
    skip_bad: bool = False

    def decode(self, split: str, raw: Raw | TpufitError) -> Any:
        """The example and its id, or what is wrong with the record."""
        if isinstance(raw, TpufitError):
            return raw
        try:
            record = parse_example(raw.content, raw.where)
            example = self.layout.example(split, record, self._image, raw.where)
        except TpufitError as error:
            return error
        return example, self.layout.id_of(record)

    def write(self, decoded: Any, writer: DatasetWriter | PieceWriter) -> None:
        if not isinstance(decoded, TpufitError):
            writer.add(*decoded)
        elif self.skip_bad:
            writer.skip(decoded.message.partition(": ")[0], decoded.message)
        else:
            raise decoded

    def fill(self, spans: Sequence[Span], writer: PieceWriter) -> None:
        for span in spans:
            for raw in span.read():
                self.write(self.decode(span.shard.split, raw), writer)

    def _image(self, content: bytes, where: str) -> Any:
        window = (self.layout.spec or {}).get("window")
        if self.size:
            return decode_image(content, self.size, where, window)
        return stored_file(content, window, where)


def group_records(shards: Sequence[Shard], stored_bytes: int, workers: Workers) -> list[list[Span]]:
    """The spans of each piece, by the data alone. `stored_bytes` is a record's least share."""
    sizes = [shard.path.stat().st_size for shard in shards]
    most = piece_bytes(sum(sizes))
    spans = [[Span(shard, bytes=size)] for shard, size in zip(shards, sizes, strict=True)]
    large = [n for n, size in enumerate(sizes) if stored_bytes or size > 2 * most]
    cuts: Iterator[Callable[[], list[Span]]] = (
        Errand(functools.partial(_cut, spans[n][0], stored_bytes, most)) for n in large
    )
    with Progress("Dividing", len(large), "files") as progress:
        for number, found in workers.run(cuts):
            spans[large[number]] = found
            progress.advance()
    groups: list[list[Span]] = []
    filled = 0
    for span in itertools.chain.from_iterable(spans):
        if (
            not groups
            or groups[-1][0].shard.split != span.shard.split
            or filled + span.bytes > most
        ):
            groups.append([])
            filled = 0
        groups[-1].append(span)
        filled += span.bytes
    return groups


def _cut(whole: Span, stored_bytes: int, most_bytes: int) -> list[Span]:
    """A file with no header to go by, such as one of gzip, stays whole."""
    spans, last, filled = [], whole, 0
    for number, (offset, size) in enumerate(record_starts(whole.shard.path)):
        if filled and filled + max(size, stored_bytes) > most_bytes:
            spans.append(last._replace(stop=number, bytes=filled))
            last, filled = Span(whole.shard, number, offset), 0
        filled += max(size, stored_bytes)
    return [*spans, last._replace(bytes=max(filled, whole.bytes - last.offset))]
