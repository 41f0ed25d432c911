"""Find the cheapest plan that fits with few compiles, starting from what shapes alone say."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tpufit.models.interface import State, array_bytes, padded_shape
from tpufit.planning.compilation import Compilation, Effort
from tpufit.program.placement import Placement
from tpufit.program.plan import Plan
from tpufit.program.workload import Workload

# Beside the batch of the running step: two that are prefetched and two of steps that are queued.
WAITING_BATCHES = 4


@dataclass(frozen=True)
class Footprint:
    """Bytes on each device under one plan, and the `rows` that it computes at a time."""

    weights: int
    optimizer: int
    gradients: int
    batch: int
    rows: int
    accumulates: bool

    @property
    def waiting_batches(self) -> int:
        return WAITING_BATCHES * self.batch

    @property
    def floor(self) -> int:
        """No compiler can get below this. Gradients need not all exist at once unless summed."""
        summed = self.gradients if self.accumulates else 0
        return self.weights + self.optimizer + summed + self.batch + self.waiting_batches


class Shapes:
    """The footprints of one job, on any number of devices."""

    def __init__(self, variables: State, workload: Workload) -> None:
        self._variables, self._workload = variables, workload
        self._state_bytes: dict[tuple[str, int], list[int]] = {}

    def footprint(self, plan: Plan, devices: int) -> Footprint:
        rows, key = self._workload.batch_size, (plan.sharding, devices)
        if key not in self._state_bytes:
            shardings = Placement(devices).state_shardings(self._variables, plan)
            self._state_bytes[key] = [*map(_shard_bytes, self._variables, shardings)]
        trainable, others, optimizer, metrics, averaged = self._state_bytes[key]
        example = sum(array_bytes(c.shape, c.dtype) for c in self._workload.columns.values())
        return Footprint(
            weights=trainable + others + metrics,
            optimizer=optimizer + averaged,
            gradients=trainable,
            batch=example * math.ceil(rows / devices),
            rows=math.ceil(rows / plan.microbatches / devices),
            accumulates=plan.microbatches > 1,
        )


def _shard_bytes(variables: Sequence[Any], shardings: Sequence[Any]) -> int:
    pairs = zip(variables, shardings, strict=True)
    return sum(array_bytes(s.shard_shape(padded_shape(v.shape, s)), v.dtype) for v, s in pairs)


Verdict = Literal["fits", "does_not_fit", "cannot_compile", "unknown"]
Step = Literal["train", "evaluation"]

MOST_COMPILES = 4
# A low-effort peak between these shares of the limit could fall on its other side at full effort,
# which has taken 1.9 times as much (5.24 GiB for 2.76) by keeping fsdp's gathered weights.
_CLOSE_BELOW, _CLOSE_ABOVE = 0.5, 1.1
# A refusal comes before the compiler has tried everything, so it may overstate the need.
_REFUSAL_DISCOUNT = 0.75
# The shares of the limit that fsdp must save: to be tried at all, and to be combined with
# microbatches, for each of which it gathers the weights again.
_WORTH_TRYING, _WORTH_SPLITTING = 0.005, 0.05


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One step under one plan. `peak_bytes` includes what waits on the device meanwhile.

    Attributes:
        compilation: None where the shapes alone rule the plan out, and for an estimate.
        peak_range: Where the peak may lie: one point for the compiler's, and None for a bound.
    """

    plan: Plan
    step: Step
    effort: Effort | Literal["shapes", "estimate"]
    peak_bytes: int | None
    verdict: Verdict
    compilation: Compilation | None = None
    peak_range: tuple[int, int] | None = None
    estimate: Any = dataclasses.field(default=None, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class SearchResult:
    """The verdict, the attempt that decided it and all the attempts in order."""

    verdict: Verdict
    decisive: Attempt
    attempts: list[Attempt]


def candidates(
    footprint: Callable[[Plan], Footprint],
    limit: int,
    batch_size: int,
    sharding: str,
    microbatches: int | None,
) -> dict[Plan, Footprint]:
    """The plans that the job allows, cheapest first."""
    whole, split = footprint(Plan("data")), footprint(Plan("fsdp"))
    saving = whole.floor - split.floor + whole.gradients - split.gradients
    shardings = [s for s in (Plan("data"), Plan("fsdp")) if sharding in ("auto", s.sharding)]
    if sharding == "auto" and saving <= _WORTH_TRYING * limit:
        del shardings[1]
    plans = [Plan(plan.sharding, microbatches or 1) for plan in shardings]
    if microbatches is None:
        base = shardings[-1 if saving > _WORTH_SPLITTING * limit else 0]
        plans += [Plan(base.sharding, count) for count in _part_counts(batch_size, whole.rows)]
    # Without microbatches there is no sum of gradients to keep, which can matter more.
    counts = [microbatches or 1, plans[-1].microbatches]
    plans += [Plan(shardings[-1].sharding, count, remat=True) for count in counts]
    return {plan: footprint(plan) for plan in plans}


def _part_counts(batch_size: int, rows_per_device: int) -> list[int]:
    """Counts that about halve a device's rows each time, preferring those that leave no gaps."""
    counts, count = [], 1
    while count < rows_per_device:
        even = [n for n in range(count + 1, 3 * count + 1) if rows_per_device % n == 0]
        count = min(even, key=lambda n: abs(n - 2 * count), default=2 * count)
        counts.append(min(count, rows_per_device, batch_size))
    return counts


class Search:
    """Tries `plans` in order, skipping those that earlier figures rule out.

    Args:
        efforts: The effort to search at, then the one that settles a close call, if any.
        allows: Is asked about a plan only when its turn may have come.
    """

    def __init__(
        self,
        plans: Mapping[Plan, Footprint],
        limit: int,
        compile_step: Callable[[Plan, Step, Effort], Compilation],
        efforts: Sequence[Effort],
        evaluates: bool,
        allows: Callable[[Plan], bool] = lambda plan: True,
    ) -> None:
        self._plans, self._limit, self._compile_step = plans, limit, compile_step
        self._efforts, self._evaluates, self._allows = efforts, evaluates, allows
        self._attempts: list[Attempt] = []

    def run(self) -> SearchResult:
        left = [plan for plan, footprint in self._plans.items() if footprint.floor <= self._limit]
        first = next(iter(self._plans))
        if not left or left[0] != first:
            smallest = first if left else min(self._plans, key=lambda p: self._plans[p].floor)
            floor = self._plans[smallest].floor
            self._attempts.append(Attempt(smallest, "train", "shapes", floor, "does_not_fit"))
        failed = None
        while left and self._train_compiles_left() > 0:
            plan = self._next(left, failed)
            if not self._allows(plan):
                left = [*filter(self._allows, left)]
                continue
            del left[: left.index(plan) + 1]
            attempt = self._try(plan, is_last=not left)
            if attempt.verdict != "does_not_fit":
                return SearchResult(attempt.verdict, attempt, self._attempts)
            failed = attempt
        closest = min(self._attempts[::-1], key=self._distance)
        return SearchResult("unknown" if left else "does_not_fit", closest, self._attempts)

    def _distance(self, attempt: Attempt) -> tuple[bool, bool, float]:
        is_guess = attempt.effort == "shapes"
        return attempt.verdict == "fits", is_guess, attempt.peak_bytes or float("inf")

    def _train_compiles_left(self) -> int:
        finished = [a.compilation.status == "compiled" for a in self._attempts if a.compilation]
        return MOST_COMPILES - sum(finished) - self._evaluates

    def _next(self, left: list[Plan], failed: Attempt | None) -> Plan:
        if failed is None:
            return left[0]
        # The last compile should not be spent on a plan that only might fit.
        room = 0.75 if self._train_compiles_left() == 1 else 1.0
        likely = (plan for plan in left if self._expected(plan, failed) <= room * self._limit)
        return next(likely, left[-1])

    def _expected(self, plan: Plan, failed: Attempt) -> float:
        """A hopeful peak for `plan`: what the shapes don't explain shrinks with the rows."""
        old, new = self._plans[failed.plan], self._plans[plan]
        is_refusal = failed.compilation and failed.compilation.status == "out_of_memory"
        needed = (failed.peak_bytes or self._limit) * (_REFUSAL_DISCOUNT if is_refusal else 1)
        unexplained = max(needed, self._limit + 1) - old.floor
        if plan.sharding != failed.plan.sharding and not old.accumulates:
            unexplained -= old.gradients - new.gradients
        if plan.remat and not failed.plan.remat:
            unexplained /= 8
        return new.floor + max(0, unexplained) * new.rows / old.rows

    def _try(self, plan: Plan, is_last: bool) -> Attempt:
        train = self._attempt(plan, "train", self._efforts[0])
        share = (train.peak_bytes or 0) / self._limit
        is_close = _CLOSE_BELOW < share <= (_CLOSE_ABOVE if is_last else 1)
        if is_close and len(self._efforts) > 1 and self._train_compiles_left() > 0:
            train = self._attempt(plan, "train", self._efforts[1])
        if train.verdict != "fits" or not self._evaluates:
            return train
        evaluation = self._attempt(plan, "evaluation", self._efforts[0])
        is_larger = (evaluation.peak_bytes or 0) > (train.peak_bytes or 0)
        return evaluation if evaluation.verdict != "fits" or is_larger else train

    def _attempt(self, plan: Plan, step: Step, effort: Effort) -> Attempt:
        compilation, footprint = self._compile_step(plan, step, effort), self._plans[plan]
        peak = compilation.peak_bytes
        if peak is not None:
            # The optimizer's state and the next training batches stay put during evaluation.
            peak += footprint.waiting_batches + (footprint.optimizer if step != "train" else 0)
        verdicts: dict[str, Verdict] = {
            "compiled": "fits" if (peak or 0) <= self._limit else "does_not_fit",
            "out_of_memory": "does_not_fit",
            "rejected": "cannot_compile",
            "no_answer": "unknown",
        }
        verdict, span = verdicts[compilation.status], None if peak is None else (peak, peak)
        attempt = Attempt(plan, step, effort, peak, verdict, compilation, span)
        self._attempts.append(attempt)
        return attempt
