"""What the two sources over Python code share: their first look, and how they describe it."""

from dataclasses import dataclass
from typing import Self

import xxhash

from tpufit.console import format_seconds
from tpufit.data.columns import Arrays, describe_columns
from tpufit.data.python_data.options import PythonData
from tpufit.data.python_data.readers import Indexed, OneShot, Reader
from tpufit.data.python_data.sampling import Sample, gives_batches, take_sample
from tpufit.data.python_data.schema import Schema, as_chunk, rows_of
from tpufit.data.source import Source
from tpufit.errors import TpufitError


@dataclass(frozen=True)
class Profile:
    """What the first items of a source show."""

    sample: Sample
    chunks: list[Arrays]
    schema: Schema
    batched: bool

    @classmethod
    def of(cls, reader: Reader, options: PythonData, like: Source | None) -> Self:
        known = like.columns if like is not None else {}
        sample = take_sample(reader)
        batched = options.batched
        if batched is None:
            batched = gives_batches(reader, sample.items, known)
        places = [reader.where(number) for number in range(len(sample.items))]
        chunks = [as_chunk(i, batched, w) for i, w in zip(sample.items, places, strict=True)]
        inherited = like.profile.schema.buckets if isinstance(like, PythonSource) else None
        schema = Schema.of(chunks, options.buckets, known, inherited)
        chunks = [schema.conform(c, w) for c, w in zip(chunks, places, strict=True)]
        if not any(map(rows_of, chunks)):
            raise TpufitError(
                "no-examples",
                f"The batches of {reader.name} are empty.",
                "Check the paths and filters that it uses.",
            )
        return cls(sample, chunks, schema, batched)


class PythonSource(Source):
    """A source that runs the user's code."""

    def __init__(self, reader: Reader, profile: Profile) -> None:
        self.reader, self.profile = reader, profile
        self.columns, self.endless = profile.schema.columns, reader.endless
        self.batch_size = max(map(rows_of, profile.chunks)) if profile.batched else None
        self.resume_caveat = self._resume_caveat()
        classes = getattr(reader.source, "classes", None)
        # torchvision lists the class names here, and Keras's image iterators each file's label.
        is_names = isinstance(classes, list | tuple) and all(type(c) is str for c in classes)
        if classes is not None and is_names and len(set(classes)) == len(classes):
            self.classes = tuple(classes) or None

    def fingerprint(self) -> str:
        """Of the size alone. No sample can prove that nothing in the content is random."""
        return xxhash.xxh3_64_hexdigest(f"python {self.reader.length}".encode())

    def first(self, count: int) -> Arrays:
        chunks = [chunk for chunk in self.profile.chunks if rows_of(chunk)][:count]
        return {name: rows[:count] for name, rows in self.profile.schema.join(chunks).items()}

    def describe(self, padding: bool = True) -> str:
        """How the source was understood, and if wanted how its batches are padded."""
        reader, schema = self.reader, self.profile.schema
        count = "endless " if self.endless else f"{reader.length:,} " if reader.length else ""
        kind = f"batches of {self.batch_size} examples" if self.batch_size else "single examples"
        lines = [f"Reading {count}{kind} from {reader.name}: {describe_columns(self.columns)}"]
        if padding and schema.is_ragged:
            lines.append(
                f"Lengths vary, so each batch is padded with zeros to {schema.buckets}; each of "
                "these compiles once. Let the model mask the padding, as with mask_zero=True."
            )
        if isinstance(reader, OneShot) and not self.endless:
            lines.append(
                "It can run only once, so later passes replay it from memory, unchanged. "
                "Pass the function that makes it to get a fresh pass each time."
            )
        return "\n  ".join(lines)

    def describe_speed(self) -> str | None:
        """A warning if the first items came slowly."""
        sample, rows = self.profile.sample, sum(map(rows_of, self.profile.chunks))
        if not sample.is_slow:
            return None
        return (
            f"The first {rows:,} examples of {self.reader.name} took "
            f"{format_seconds(sample.seconds)}: {rows / sample.seconds:,.1f} examples/s. If it "
            'stays that slow, the devices will wait for it. Job(cache="folder") reads it only once.'
        )

    def _resume_caveat(self) -> str | None:
        name = self.reader.name
        if self.profile.sample.is_random:
            return (
                f"Resume cannot be exact: {name} draws random numbers of its own. A resumed run "
                "keeps its weights, optimizer and step, but sees other examples. For exact resume, "
                "leave shuffling to tpufit and pass augmentation as Job(augment=...)."
            )
        if not isinstance(self.reader, Indexed):
            return (
                f"Resume is exact only if {name} repeats itself in a new process, and it reads it "
                'again up to the step reached. Job(cache="folder") makes it exact and immediate.'
            )
        if self.profile.batched:
            return (
                f"Resume is exact only if {name} gives the same batches in a new process, "
                "which an unseeded shuffle in on_epoch_end does not."
            )
        return None
