"""The unit of packing: a few consecutive examples, from their files to a writer's rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tpufit.errors import TpufitError, option
from tpufit.features.spec import Example, FeatureSpec, gives_several_rows
from tpufit.features.volumes.preparation import DtypeTooNarrow
from tpufit.findings import counted
from tpufit.packing.masks import extract_with_masks
from tpufit.packing.parts import PackPlan
from tpufit.packing.workers import Failure, Rows, extract_task

Raws = tuple[list[Any], list[Any] | None]


class Stretch(NamedTuple):
    """The examples of a split from number `start` on. The first split has the name ""."""

    split: str
    start: int
    examples: list[Example]
    columns: dict[str, Any]
    masks: list[Any] | None

    @property
    def raws(self) -> Raws:
        return [example.raw for example in self.examples], self.masks


class RowSink(Protocol):
    def add_rows(self, chunk: Mapping[str, Any], ids: Sequence[str] | None) -> None: ...

    def skip(self, name: str, reason: str) -> None: ...


class Packer(NamedTuple):
    """What is the same for every stretch. `out` and `total` serve only to word a refusal."""

    spec: FeatureSpec
    store: str
    skip_bad: bool
    out: str
    total: int

    def extract(self, task: Raws) -> list[Rows | Failure]:
        raws, masks = task
        if masks:
            return extract_with_masks(self.spec, self.store, raws, masks)
        return extract_task(self.spec, self.store, raws)

    def write(self, stretch: Stretch, results: list[Rows | Failure], sink: RowSink) -> None:
        several = gives_several_rows(self.spec)
        for result in results:
            if isinstance(result, Rows):
                origins = np.array(result.origins, np.int32)
                columns = result.columns | {n: all_[origins] for n, all_ in stretch.columns.items()}
                if several:
                    columns.setdefault("group", stretch.start + origins)
                sink.add_rows(columns, [stretch.examples[at].id for at in result.origins])
            elif self._needs_wider_dtype(result.error):
                raise result.error
            elif self.skip_bad:
                example = stretch.examples[result.origin]
                sink.skip(example.id if several else str(example.raw), result.error.message)
            else:
                raise self.refusal(result.error) from result.error

    def fill(self, stretches: Sequence[Stretch], sink: RowSink) -> None:
        for stretch in stretches:
            self.write(stretch, self.extract(stretch.raws), sink)

    def refusal(self, error: TpufitError) -> TpufitError:
        fix = f"Nothing was written to {self.out}. {error.fix}".strip()
        if self.total > 1:
            others = counted(self.total - 1, "example")
            fix += f" With {option('skip_bad', True)}, the other {others} would be packed."
        return TpufitError(error.code, error.message, fix)

    def _needs_wider_dtype(self, error: TpufitError) -> bool:
        return isinstance(error, DtypeTooNarrow) and error.needed != self.spec["dtype"]


def cut(plan: PackPlan, step: int) -> list[Stretch]:
    return [
        Stretch(
            "" if part is plan.parts[0] else part.name,
            start,
            part.examples[start : start + step],
            {name: values[start : start + step] for name, values in part.columns.items()},
            part.masks and part.masks[start : start + step],
        )
        for part in plan.parts
        for start in range(0, len(part.examples), step)
    ]


def are_table_texts(plan: PackPlan) -> bool:
    return plan.spec["kind"] == "text" and not isinstance(plan.parts[0].examples[0].raw, Path)
