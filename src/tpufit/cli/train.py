import contextlib
import functools
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import tpufit
from tpufit.cli.reporting import JsonOption, Outcome, reporting
from tpufit.cli.targets import (
    BackboneOption,
    CropOption,
    FoldOption,
    LearningRateOption,
    LoraAlphaOption,
    LoraOption,
    LoraTargetsOption,
    PackingOption,
    WeightsOption,
    load_job,
    read_fold,
    split_script,
)
from tpufit.cli.trick_options import (
    AugmentOption,
    ClassWeightOption,
    CutmixOption,
    EmaOption,
    FreezeOption,
    InitFromOption,
    LabelSmoothingOption,
    MixupOption,
)
from tpufit.console import is_silent
from tpufit.errors import EXIT_RESUMABLE, TpufitError, quoted
from tpufit.runtime.collector import collecting_seldom, importing_for_good
from tpufit.scores import NAMES, metric_named

if TYPE_CHECKING:
    from tpufit.training.fit import FitOptions

_HOSTS = "Several hosts (a TPU slice needs none of these)"


def train(
    target: Annotated[str, typer.Argument(help="file.py:job, or a packed dataset.")],
    out: Annotated[str, typer.Option(help="The run directory: a folder or a gs:// path.")],
    extra: Annotated[
        list[str] | None,
        typer.Argument(help="More packed datasets to train on, and never to validate on."),
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="The epoch to stop after.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Examples a step, over all devices.")
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(
            min=2,
            help="Cross-validate: train this many folds into OUT/fold0 and on, and write "
            "OUT/oof.csv.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"What to report, and to keep the best epoch by: {NAMES}, or file.py:name.",
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, help="Of the first weights, order and augmentation; not of the split."),
    ] = None,
    backbone: BackboneOption = None,
    weights: WeightsOption = None,
    crop: CropOption = None,
    lora: LoraOption = None,
    lora_alpha: LoraAlphaOption = None,
    lora_targets: LoraTargetsOption = None,
    packing: PackingOption = None,
    fold: FoldOption = None,
    learning_rate: LearningRateOption = None,
    ema: EmaOption = None,
    mixup: MixupOption = None,
    cutmix: CutmixOption = None,
    label_smoothing: LabelSmoothingOption = None,
    class_weight: ClassWeightOption = None,
    augment: AugmentOption = None,
    init_from: InitFromOption = None,
    freeze: FreezeOption = False,
    loader_processes: Annotated[
        int | None,
        typer.Option(
            min=1, help="Run the augmentation or a Python dataset in this many processes."
        ),
    ] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(help="Steps between checkpoints; by default they are timed.")
    ] = None,
    time_limit: Annotated[
        str | None, typer.Option(help="Save and exit with 75 after this long, as in 8h or 90m.")
    ] = None,
    require: Annotated[
        str | None, typer.Option(help="Fail unless running on this: tpu, gpu or cpu.")
    ] = None,
    simulate: Annotated[int | None, typer.Option(help="Use N virtual CPU devices.")] = None,
    resume_from: Annotated[
        str | None, typer.Option(help="Continue this read-only run in the new run directory.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Trace ten steps for XProf, into RUN/tensorboard.")
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(help="HOST:PORT of host 0.", rich_help_panel=_HOSTS)
    ] = None,
    hosts: Annotated[
        int | None, typer.Option(help="How many hosts train.", rich_help_panel=_HOSTS)
    ] = None,
    host_index: Annotated[
        int | None, typer.Option(help="Which host this is, from 0.", rich_help_panel=_HOSTS)
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Train on every device. The same command resumes; more epochs extend a finished run.

    Example: `tpufit train packed --out run --epochs 10`

    Example: `tpufit train packed --folds 5 --metric auc --out cv`

    Example: `tpufit train chats --lora 16 --out run`

    Example: `tpufit train packed pseudo --init-from run --out second`
    """
    with _leaving_lost_peers(), reporting(as_json) as outcome, _stopping_resumably():
        if metric is not None and ".py:" not in metric:  # A user's file may import Keras.
            metric_named(metric)
        chosen = read_fold(fold)
        if folds is not None and chosen is not None:
            raise TpufitError(
                "bad-argument",
                "--folds trains every fold, and --fold trains one model.",
                "Leave out one of them.",
            )
        with importing_for_good():
            machine = tpufit.setup(
                require=require,
                simulate=simulate,
                coordinator=coordinator,
                hosts=hosts,
                host_index=host_index,
            )
            from tpufit.training.fit import FitOptions, fit_until_stopped

        load = functools.partial(
            collecting_seldom()(load_job),  # A script may import torch.
            target,
            epochs=epochs,
            batch_size=batch_size,
            backbone=backbone,
            weights=weights,
            crop=crop,
            lora=lora,
            lora_alpha=lora_alpha,
            lora_targets=lora_targets,
            packing=packing,
            metric=metric,
            seed=seed,
            learning_rate=learning_rate,
            ema=ema,
            mixup=mixup,
            cutmix=cutmix,
            label_smoothing=label_smoothing,
            class_weight=class_weight,
            augment=augment,
            init_from=init_from,
            freeze=freeze or None,
            loader_processes=loader_processes,
            extra=extra or (),
        )
        script = split_script(target)
        options = FitOptions(
            checkpoint_every=checkpoint_every,
            time_limit=time_limit,
            resume_from=resume_from,
            profile=profile,
            target=f"{script[0]}:{script[1]}" if script else None,
        )
        if folds is not None:
            job = load() if script else lambda fold: load(fold=fold)
            _train_folds(job, out, folds, options, outcome)
            outcome.fields["machine"] = vars(machine)
            return
        run, _ = fit_until_stopped(load(runs=(out, resume_from), fold=chosen), out, options)
        outcome.fields = {
            "path": out,
            "finished": run.finished,
            "step": run.step,
            "history": run.history,
            "machine": vars(machine),
        }
        if not run.finished:
            outcome.exit_code = EXIT_RESUMABLE
        elif not is_silent():
            outcome.text = f"Finished at step {run.step}.\nNext: tpufit export {quoted(out)} bundle"


def _train_folds(
    job: "tpufit.Job | Callable[..., tpufit.Job]",
    out: str,
    folds: int,
    options: "FitOptions",
    outcome: Outcome,
) -> None:
    from tpufit.runs.folds import OOF_FILE, FoldsFolder
    from tpufit.training.cross_validation import cross_validate_until_stopped

    result, _ = cross_validate_until_stopped(job, out, folds, options)
    table = FoldsFolder(out).address(OOF_FILE) if result.finished else None
    outcome.fields = {"path": out, "oof": table} | result._to_json()
    lines = [f"\n{result}"]
    if result.finished:
        if (result.held_out_tuned_score or math.inf) < (result.oof_score or -math.inf):
            lines.append("The thresholds do not carry over, so predict with --threshold none.")
        lines += [f"Wrote {table}.", f"Next: tpufit export {quoted(out)} bundle"]
    else:
        outcome.exit_code = EXIT_RESUMABLE
    outcome.text = "" if is_silent() else "\n".join(lines)


@contextlib.contextmanager
def _stopping_resumably() -> Iterator[None]:
    """Before the loop takes over the signals there is nothing to save, so leave at once."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise TpufitError(
            "interrupted", "Training was interrupted.", "Run it again to continue.", EXIT_RESUMABLE
        ) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextlib.contextmanager
def _leaving_lost_peers() -> Iterator[None]:
    """After an error, JAX would wait at exit for hosts that will not come, and then abort."""
    try:
        yield
    except typer.Exit as ending:
        jax = sys.modules.get("jax")
        if isinstance(ending.__cause__, TpufitError) and jax and jax.distributed.is_initialized():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ending.exit_code)
        raise
