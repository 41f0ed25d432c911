"""What must stay the same for a run to continue, and how to name a difference."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpufit.columns import describe_columns
from tpufit.console import say
from tpufit.data.source import Source
from tpufit.errors import TpufitError
from tpufit.models.interface import Model, is_of_base
from tpufit.models.stored import edited_parts
from tpufit.program.program import Program
from tpufit.storage import mirrors
from tpufit.store.row_digests import known_by_files

_MOST_DIFFERENCES_NAMED = 5


def identify(program: Program) -> dict[str, Any]:
    workload, model = program.workload, program.model
    identity: dict[str, Any] = {
        "data": _describe_source(workload.data),
        "validation data": workload.validation and _describe_source(workload.validation),
        "batch size": workload.batch_size,
        "steps per epoch": workload.steps_per_epoch,
        "seed": workload.seed,
        "class weights": workload.class_weight,
        "model": model.identity()
        | {
            f"{group} variables": [*map(_describe_variable, variables)]
            for group, variables in program.variables._asdict().items()
            if group != "averaged"
        },
    }
    # Only where they are set, so that runs from before them still continue.
    names = ("ema", "mixup", "cutmix", "label_smoothing")
    settings = {name.replace("_", " "): getattr(workload, name) for name in names}
    identity |= {n: v for n, v in (settings | {"augment": workload.preset}).items() if v}
    return dict(json.loads(json.dumps(identity)))


def as_stored(identity: dict[str, Any], stored: dict[str, Any], program: Program) -> dict[str, Any]:
    """`identity` for a run whose dataset had no digests, and has since been packed again."""
    sources = {"data": program.workload.data, "validation data": program.workload.validation}
    with known_by_files():
        return identity | {
            name: stored[name]
            for name, source in sources.items()
            if source and identity[name] != stored.get(name) == _describe_source(source)
        }


def require_same(
    run_dir: Path, stored: dict[str, Any], current: dict[str, Any], version: int | None = None
) -> None:
    """`version` is the run's version of the recipes, if the job was first made at another."""
    differences = list(_differences("", stored, current))
    if not differences:
        return
    lines = [f"  {difference}" for difference in differences[:_MOST_DIFFERENCES_NAMED]]
    if len(differences) > len(lines):
        lines.append(f"  and {len(differences) - len(lines)} more")
    fix = "Train into a new folder, or undo the change to resume."
    if version is not None:
        fix += (
            f" The run has version {version} of the recipes: if you copied a recipe or wrapped its "
            f"model, pass version={version} to each part that takes it."
        )
    raise TpufitError(
        "run-mismatch",
        "\n".join([f"{run_dir} belongs to another job:", *lines]),
        f"Nothing in {run_dir} was changed. {fix}",
    )


def warn_of_edits(run_dir: Path, model: Model) -> None:
    """No refusal, since mending a layer's code or retuning a loss can be the intent."""
    if edited := edited_parts(run_dir, model):
        say(
            f"Warning: {' and '.join(edited)} changed since {mirrors.address(run_dir)} last "
            "trained. Its weights are used as they are. To train afresh, use a new folder."
        )


def _describe_variable(variable: Any) -> str:
    """The dtype of a base follows the precision, which may change when a run moves."""
    return f"{'base' if is_of_base(variable) else variable.dtype}{list(variable.shape)}"


def _describe_source(source: Source) -> dict[str, Any]:
    return {
        "examples": source.examples,
        "columns": describe_columns(source.columns),
        "content": source.fingerprint(),
    }


def _differences(path: str, stored: Any, current: Any) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(current, dict):
        # A setting that only one side has comes from another version, not another model.
        is_settings = path.endswith("settings")
        for key in stored | current:
            is_optional = is_settings or key in ("class", "operations")
            if not is_optional or (key in stored and key in current):
                yield from _differences(f"{path} {key}", stored.get(key), current.get(key))
    elif (
        isinstance(stored, list)
        and isinstance(current, list)
        and path.endswith(("layers", "variables"))
    ):
        if len(stored) != len(current):
            yield f"{path.strip()}: the run has {len(stored)}, this job has {len(current)}"
        else:
            for position, (old, new) in enumerate(zip(stored, current, strict=True)):
                yield from _differences(f"{path}[{position}]", old, new)
    elif stored != current:
        yield f"{path.strip()}: the run has {stored}, this job has {current}"
