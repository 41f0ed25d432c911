"""`from_torch`: a PyTorch module with all that its training loop would use."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Self

from tpufit.errors import TpufitError, check_choice, import_extra

_OLDEST_TORCH = (2, 8)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TorchTraining:
    """What `from_torch` returns. Pass it to `Job`, or return it from a builder.

    Example:
        import torch

        net = torch.nn.Linear(64, 10)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        model = tpufit.from_torch(net, loss=torch.nn.CrossEntropyLoss(), optimizer=optimizer)
        job = tpufit.Job(model=model, data=(torch.randn(256, 64), torch.randint(10, (256,))))
    """

    _net: Any
    _loss: Any
    _optimizer: Any
    _scheduler: Any
    _interval: str
    _clip_norm: float | None
    _metrics: tuple[Any, ...]
    _monitor: str | None

    def __call__(self) -> Self:
        """It is its own builder."""
        return self

    def __repr__(self) -> str:
        return f"<{type(self._net).__name__} with {type(self._optimizer).__name__}, from torch>"


def from_torch(
    net: Any,
    *,
    loss: Any,
    optimizer: Any,
    scheduler: Any = None,
    scheduler_interval: str = "step",
    clip_norm: float | None = None,
    metrics: Sequence[Any] | None = (),
    monitor: str | None = None,
) -> TorchTraining:
    """Make a PyTorch module a model for `Job`. It is translated to JAX, and is not changed itself.

    Example:
        import torch

        def build():
            net = torch.nn.Linear(64, 10)
            optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
            loss = torch.nn.CrossEntropyLoss()
            return tpufit.from_torch(net, loss=loss, optimizer=optimizer, metrics=["accuracy"])

        x, y = torch.randn(256, 64), torch.randint(10, (256,))
        run = tpufit.fit(tpufit.Job(model=build, data=(x, y)), "runs/torch")
        torch.nn.Linear(64, 10).load_state_dict(run.state_dict())

    Args:
        net: It gets a batch's `x` as it is: an array as one argument, a tuple as several, a dict
            as keywords. Integer arrays arrive as `torch.long`.
        loss: `loss(outputs, y)`, written in torch. With None, `y` is passed to `net` as `labels`,
            and the `loss` of its output is used.
        optimizer: torch's SGD, Adam, AdamW, RMSprop, Adagrad, NAdam or RAdam, made over `net`.
        scheduler: One of torch's, transformers' or timm's, made over `optimizer`.
        scheduler_interval: Whether `scheduler.step()` follows each "step" or each "epoch".
            `ReduceLROnPlateau` always goes by epochs.
        clip_norm: As in `clip_grad_norm_`.
        metrics: Keras's names or objects, or torch functions of `(outputs, y)`.
        monitor: The entry of the history that `ReduceLROnPlateau` watches. By default the
            validation loss or, for `mode="max"`, the first metric.
    """
    torch = import_extra("torch", "torch", "Training a PyTorch model")
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
        raise TpufitError(
            "missing-extra", f"torch is at {torch.__version__}.", 'Run: pip install "torch>=2.8"'
        )
    from tpufit.models.torch.optimizers import method_of

    if not isinstance(net, torch.nn.Module):
        raise _bad("net", net, "a torch.nn.Module")
    if loss is not None and (not callable(loss) or isinstance(loss, type) or _is_keras(loss)):
        raise _bad("loss", loss, "a torch loss such as torch.nn.CrossEntropyLoss(), or None")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise _bad("optimizer", optimizer, "one such as torch.optim.AdamW(net.parameters())")
    method_of(optimizer)
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise _bad("scheduler", scheduler, "a scheduler that was made over this optimizer")
    check_choice("scheduler_interval", scheduler_interval, ("step", "epoch"))
    if clip_norm is not None and not (isinstance(clip_norm, Real) and 0 < clip_norm < math.inf):
        raise _bad("clip_norm", clip_norm, "a positive number such as 1.0, or None")
    metrics = () if metrics is None else metrics
    listed = tuple(metrics) if isinstance(metrics, list | tuple) else (metrics,)
    for metric in listed:
        is_stateful = hasattr(metric, "update") and hasattr(metric, "compute")
        if not (isinstance(metric, str) or callable(metric)) or is_stateful:
            raise _bad("A metric", metric, "a Keras name or object, or a function of (outputs, y)")
    return TorchTraining(
        net, loss, optimizer, scheduler, scheduler_interval, clip_norm, listed, monitor
    )


def _is_keras(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("keras.")


def _bad(name: str, value: object, expected: str) -> TpufitError:
    return TpufitError("bad-argument", f"{name} is {value!r:.200}.", f"Pass {expected}.")
