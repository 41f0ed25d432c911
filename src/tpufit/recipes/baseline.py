"""What every recipe shares: the split, the optimizer, the schedule and the best epoch."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Protocol, TypedDict

import keras

import tpufit
from tpufit.console import say
from tpufit.errors import TpufitError, check_count
from tpufit.recipes.best_epoch import KeepBestEpoch
from tpufit.recipes.coverage import warn_of_missing_classes
from tpufit.recipes.tasks import Task

FOLDS = 5
_FEWEST_TO_SPLIT = 10
_ENOUGH_TO_VALIDATE = 1000


class Training(TypedDict, total=False):
    """What every recipe takes. None, or leaving one out, gives the recipe's own choice.

    Attributes:
        learning_rate: The peak of the schedule.
        fold: Validate on this one of five folds, 0 to 4.
    """

    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    fold: int | None


class Goal(Protocol):
    @property
    def monitor(self) -> str | None: ...

    def objective(self) -> dict[str, Any]: ...


def baseline_job(
    network: Callable[["tpufit.BuildContext"], keras.Model],
    task: Goal,
    dataset: "tpufit.Dataset",
    training: Training,
    *,
    epochs: int,
    learning_rate: float,
    largest_batch: int = 256,
    augment: Callable[..., Any] | None = None,
) -> "tpufit.Job":
    """A job that compiles `network` for `task`, with AdamW, a warm-up and a cosine decay.

    `learning_rate` is the one for a batch of 32, and grows with the root of the batch.
    """
    if unknown := training.keys() - Training.__annotations__.keys():
        raise TpufitError(
            "bad-argument",
            f"This recipe has no option {', '.join(sorted(unknown))}.",
            f"Every recipe takes {', '.join(Training.__annotations__)}.",
        )
    given: dict[str, Any] = {name: value for name, value in training.items() if value is not None}
    data, validation = split(dataset, given.get("fold"))
    epochs = check_count("epochs", given.get("epochs", epochs))
    batch_size = given.get("batch_size", _batch_size(len(data), largest_batch))
    steps = epochs * math.ceil(len(data) / check_count("batch_size", batch_size))
    peak = given.get("learning_rate", learning_rate * math.sqrt(max(batch_size, 16) / 32))
    if not isinstance(peak, Real) or not 0 < float(peak) < math.inf:
        raise TpufitError(
            "bad-argument", f"learning_rate is {peak!r}.", "Pass a positive number such as 3e-4."
        )
    held_out = "none left to validate" if validation is None else f"{len(validation):,} to validate"
    say(
        f"Recipe: {task}; {len(data):,} examples to train on, {held_out}; "
        f"{epochs} epochs in batches of {batch_size}, peak learning rate {peak:.2g}"
    )
    if isinstance(task, Task) and validation is not None:
        warn_of_missing_classes(task, data, validation)

    def build(context: "tpufit.BuildContext") -> keras.Model:
        model = network(context)
        model.compile(_optimizer(float(peak), steps), **task.objective())
        return model

    return tpufit.Job(
        model=build,
        data=data,
        validation=validation,
        batch_size=batch_size,
        epochs=epochs,
        augment=augment,
        callbacks=[KeepBestEpoch(task.monitor)],
    )


def split(dataset: "tpufit.Dataset", fold: int | None) -> tuple[Any, Any]:
    """The chosen fold; else the packed validation split; else a share, if one can be spared."""
    if fold is not None:
        if check_count("fold", fold, 0) >= FOLDS:
            raise TpufitError("bad-argument", f"fold is {fold}.", f"Pass 0 to {FOLDS - 1}.")
        return dataset.folds(FOLDS)[fold]
    packed = getattr(dataset, "splits", {}).get("validation")
    if packed is not None and any(name.startswith("y") for name in packed.columns):
        return dataset, packed
    if len(dataset) < _FEWEST_TO_SPLIT or len(set(dataset.groups or ())) == 1:
        return dataset, None
    return dataset.split(min(max(_ENOUGH_TO_VALIDATE / len(dataset), 0.02), 0.15))


def _batch_size(examples: int, largest: int) -> int:
    """As large as leaves a few hundred steps an epoch. It never depends on the hardware."""
    size = 32
    while 2 * size * 200 <= examples:
        size *= 2
    return min(size, largest)


def _optimizer(peak: float, steps: int) -> keras.Optimizer:
    warmup = steps // 10
    schedule = keras.optimizers.schedules.CosineDecay(
        peak / 30 if warmup else peak,
        steps - warmup,
        alpha=0.01,
        warmup_target=peak if warmup else None,
        warmup_steps=warmup,
    )
    # The usual momentum remembers ten steps, which in a run of a few dozen makes it overshoot.
    momentum = min(max(1 - 25 / steps, 0.6), 0.9)
    optimizer = keras.optimizers.AdamW(
        schedule, beta_1=momentum, weight_decay=0.01, global_clipnorm=1.0
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return optimizer
