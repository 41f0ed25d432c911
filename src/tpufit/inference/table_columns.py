"""A model's outputs as the columns of a table: labels, probabilities or numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpufit.data.columns import Arrays
from tpufit.errors import TpufitError
from tpufit.inference.bundle import Bundle, Head

Cells = list[str]


class Target(NamedTuple):
    """One output, which is a row of numbers for each example.

    Attributes:
        title: The header of its column, where it needs only one.
        names: What its numbers are called. One output that stands for two classes has two.
        is_named: Whether `names` came with the data, and are not just positions.
        positive: Of two classes, the one that the user chose for a single number to refer to.
    """

    output: str
    head: Head
    title: str
    names: list[str]
    is_named: bool
    positive: int | None = None

    @property
    def scored(self) -> int:
        return 1 if self.positive is None else self.positive

    @property
    def is_binary(self) -> bool:
        return self.head.task == "classes" and len(self.names) == 2

    def numbers(self, outputs: Arrays) -> np.ndarray:
        """A probability, or for regression a value, for each of `names`."""
        values = outputs[self.output].reshape(len(outputs[self.output]), -1)
        is_softmax = self.head.task == "classes" and values.shape[1] > 1
        if self.head.logits and is_softmax:
            values = np.exp(values - values.max(axis=1, keepdims=True))
            values /= values.sum(axis=1, keepdims=True)
        elif self.head.logits:
            values = np.exp(-np.logaddexp(0, -values))
        return np.hstack([1 - values, values]) if values.shape[1] < len(self.names) else values

    def number_cells(self, outputs: Arrays, column: int) -> Cells:
        # NumPy prints the fewest digits that read back as the same float32.
        return self.numbers(outputs)[:, column].astype(str).tolist()

    def yes_or_no_cells(self, outputs: Arrays, threshold: float | None, column: int) -> Cells:
        return [str(int(flag)) for flag in self._chosen(outputs, threshold)[:, column]]

    def label_cells(self, outputs: Arrays, threshold: float | None) -> Cells:
        separator = "|" if any(" " in name for name in self.names) else " "
        chosen = self._chosen(outputs, threshold)
        return [separator.join(self.names[i] for i in np.flatnonzero(row)) for row in chosen]

    def _chosen(self, outputs: Arrays, threshold: float | None) -> np.ndarray:
        numbers = self.numbers(outputs)
        if self.head.task == "multilabel":
            return numbers >= (0.5 if threshold is None else threshold)
        best = numbers.argmax(axis=1)
        if self.is_binary and threshold is not None:
            best = np.where(numbers[:, self.scored] >= threshold, self.scored, 1 - self.scored)
        return best[:, None] == np.arange(len(self.names))


class TableColumn(NamedTuple):
    """`holds` is "label", or "number" or "yes or no" for the entry `entry` of the target."""

    title: str
    target: Target
    holds: str
    entry: int = 0

    def cells(self, outputs: Arrays, threshold: float | None) -> Cells:
        if self.holds == "label":
            return self.target.label_cells(outputs, threshold)
        if self.holds == "number":
            return self.target.number_cells(outputs, self.entry)
        return self.target.yes_or_no_cells(outputs, threshold, self.entry)


def targets_of(bundle: Bundle) -> list[Target]:
    targets = []
    for name, column in bundle.outputs.items():
        sizes = [size for size in column.shape if size != 1]
        if len(sizes) > 1 or -1 in sizes:
            raise TpufitError(
                "bad-argument",
                f"For each example, {name} has the shape {list(column.shape)}, which is no row.",
                "Write arrays, with --out predictions.npy or --out predictions.npz.",
            )
        head, count = bundle.heads[name], max(sizes, default=1)
        count = 2 if (head.task, count) == ("classes", 1) else count
        known: Sequence[str] = bundle.classes or ()
        if head.task == "regression":
            known = (bundle.features or {}).get("targets") or ()
        is_named = len(known) == count
        names = list(known) if is_named else [str(entry) for entry in range(count)]
        title = name.removeprefix("outputs/").replace("#", "output_").replace("/", "_")
        title = "label" if len(bundle.outputs) == 1 else title
        targets.append(Target(name, head, title, names, is_named))
    return targets


def with_positive(targets: Sequence[Target], name: str) -> list[Target]:
    if not any(target.is_binary and name in target.names for target in targets):
        raise TpufitError(
            "bad-argument",
            f"positive is {name!r}, and the model predicts {targets[0].names!s:.200}.",
            "Name one class of a model that has two.",
        )
    return [
        t._replace(positive=t.names.index(name)) if t.is_binary and name in t.names else t
        for t in targets
    ]


def default_columns(targets: Sequence[Target], probabilities: bool) -> list[TableColumn]:
    columns = []
    for target in targets:
        if target.head.task != "regression" and not probabilities:
            columns.append(TableColumn(target.title, target, "label"))
        elif len(target.names) == 1 or target.positive is not None:
            columns.append(TableColumn(target.title, target, "number", target.positive or 0))
        else:
            is_bare = len(targets) == 1 and (target.is_named or target.head.task != "regression")
            for entry, name in enumerate(target.names):
                title = name if is_bare else f"{target.title}_{name}"
                columns.append(TableColumn(title, target, "number", entry))
    return columns
