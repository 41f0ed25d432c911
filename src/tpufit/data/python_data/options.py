"""`PythonData`: what a user can say about a source where the defaults guess wrong."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tpufit.errors import TpufitError, check_count


@dataclass(frozen=True, eq=False)
class PythonData:
    """A Python source with options, for use wherever the source itself is accepted.

    Example:
        tpufit.Job(model=build, data=tpufit.PythonData(sentences, buckets=[64, 128, 384]))

    Attributes:
        source: A generator function, a PyDataset, a tf.data or torch dataset, or any indexable.
        batched: Whether it gives batches or single examples. None goes by its type and shapes.
        buckets: The lengths that sequences are padded to. By default, powers of two from 32.
        workers: How many threads may index it at once. By default one, or a PyDataset's own.
    """

    source: Any
    _: KW_ONLY
    batched: bool | None = None
    buckets: Sequence[int] | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.batched, bool | None):
            raise TpufitError(
                "bad-argument", f"batched is {self.batched!r:.200}.", "Pass True, False or None."
            )
        if self.workers is not None:
            check_count("workers", self.workers)
        if self.buckets is not None:
            given = self.buckets if isinstance(self.buckets, Iterable) else [self.buckets]
            lengths = sorted({check_count("A bucket", length) for length in given})
            if not lengths:
                raise TpufitError(
                    "bad-argument", "buckets is empty.", "Pass lengths, such as [64, 128, 384]."
                )
            object.__setattr__(self, "buckets", tuple(lengths))
