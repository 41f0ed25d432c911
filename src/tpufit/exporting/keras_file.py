"""Write model.keras: float32, not compiled, and kept only if it loads again and agrees."""

import datetime
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import keras

from tpufit.console import say
from tpufit.exporting.restoring import custom_objects, in_float32
from tpufit.exporting.serving import Serving
from tpufit.exporting.verification import FLOAT32_TOLERANCE, Trial, relative_difference
from tpufit.inference.bundle import KERAS_FILE
from tpufit.inference.runtimes import first_line

_WEIGHTS_ENTRY = "model.weights.h5"


def write_keras_file(folder: Path, serving: Serving, config: Any, trial: Trial) -> float | None:
    """Return the file's difference from the model, or None if the bundle has to do without it."""
    path = folder / KERAS_FILE
    try:
        if config is None:
            raise ValueError("it has no get_config")
        with warnings.catch_warnings(action="ignore"):
            _write_archive(path, serving.model, in_float32(config))
            objects = custom_objects(config, serving.model)
            loaded = keras.saving.load_model(path, objects, compile=False, safe_mode=False)
        outputs = Serving(loaded, serving.inputs).run(trial.inputs)
        if (difference := relative_difference(outputs, trial.expected)) <= FLOAT32_TOLERANCE:
            return difference
        reason = f"its config gives a model that differs by {difference:.2g}"
    except OSError:
        raise
    except Exception as error:  # Loading runs the user's layers, which may raise anything.
        reason = first_line(error)
    path.unlink(missing_ok=True)
    say(f"The bundle works without {KERAS_FILE}, which Keras could not load again: {reason}")
    return None


def _write_archive(path: Path, model: keras.Model, config: Any) -> None:
    """Not `model.save`: the config from training time has the names that classes registered."""
    weights = path.with_name(_WEIGHTS_ENTRY)
    optimizer = vars(model).get("optimizer")
    vars(model)["optimizer"] = None
    try:
        model.save_weights(weights)
        metadata = {
            "keras_version": keras.__version__,
            "date_saved": f"{datetime.datetime.now():%Y-%m-%d@%H:%M:%S}",
        }
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("metadata.json", json.dumps(metadata))
            archive.writestr("config.json", json.dumps(config))
            archive.write(weights, _WEIGHTS_ENTRY)
    finally:
        vars(model)["optimizer"] = optimizer
        weights.unlink(missing_ok=True)
