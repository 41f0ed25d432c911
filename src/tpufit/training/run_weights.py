"""The weights that a run has come to, read whole and without its job."""

from pathlib import Path
from typing import Any

import jax

from tpufit.errors import TpufitError
from tpufit.files import PathLike
from tpufit.models.stored import StoredModel
from tpufit.runs.record import CHECKPOINTS_FOLDER, FINAL_FOLDER, RunRecord
from tpufit.training.checkpoints import Checkpoints
from tpufit.training.frozen import FrozenWeights


def read_weights(
    run_dir: Path,
    record: RunRecord,
    stored: StoredModel,
    device: Any,
    *,
    base: PathLike | None = None,
    with_base: bool = True,
) -> tuple[Any, int]:
    """With their step.

    Args:
        base: The folder of the run's base model, if it is no longer where training found it.
        with_base: If false the base need not exist, and the weights that only it has are None.
    """
    folder = run_dir / (CHECKPOINTS_FOLDER if record.final_step is None else FINAL_FOLDER)
    place = jax.device_put(0, device).sharding
    wanted = tuple(
        [jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=place) for dtype, shape in group]
        for group in stored.variables
    )
    if folder.is_dir():
        frozen = FrozenWeights(run_dir, record, base_folder=base)
        with Checkpoints(folder, frozen=frozen, read_only=True) as checkpoints:
            if (step := checkpoints.latest_step()) is not None:
                return checkpoints.restore_weights(step, wanted, with_base=with_base), step
    raise TpufitError("no-checkpoint", f"{run_dir} has no checkpoint yet.", "Train it first.")
