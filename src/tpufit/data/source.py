"""What training needs from data of any kind."""

import abc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tpufit.data.columns import Arrays, Column
from tpufit.features.spec import FeatureSpec

Augment = Callable[[Arrays, np.random.Generator], Arrays]


class Batch(NamedTuple):
    """This host's part of a global batch, in which the first `rows` rows are real."""

    arrays: Arrays
    rows: int


class BatchLayout(NamedTuple):
    """A global batch of `size` rows, padded to divide among devices; this host loads `slots`.

    A slot past the real rows repeats one of them: slot `s` holds row `s % rows`.
    """

    size: int
    slots: np.ndarray

    @classmethod
    def whole(cls, size: int) -> "BatchLayout":
        return cls(size, np.arange(size))


class Source(abc.ABC):
    """Examples with the same columns, as a training stream or once through in order."""

    columns: dict[str, Column]
    classes: tuple[str, ...] | None = None
    features: FeatureSpec | None = None

    @property
    @abc.abstractmethod
    def examples(self) -> int | None:
        """How many examples there are, or None if only reading them all would tell."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes with the content, by which a run recognises its data."""

    @abc.abstractmethod
    def shuffled(
        self, layout: BatchLayout, seed: int, start_step: int = 0, augment: Augment | None = None
    ) -> Iterator[Batch]:
        """Endless full batches, from `start_step` on."""

    @abc.abstractmethod
    def in_order(self, layout: BatchLayout) -> Iterator[Batch]:
        """Every example once. Only the last batch can have fewer real rows."""
