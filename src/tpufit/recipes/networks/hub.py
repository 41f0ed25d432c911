"""Pretrained checkpoints in the Hugging Face layout, from the hub or from a folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tpufit.errors import TpufitError, import_extra

_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"


class Checkpoint:
    """`config.json` and `model.safetensors`. The weights are fetched only when they are read."""

    def __init__(self, name: str) -> None:
        self.name = name
        path = self._file(_CONFIG_FILE)
        try:
            self.config: dict[str, Any] = {**json.loads(path.read_bytes())}
        except (ValueError, TypeError) as error:
            raise self.unusable(f"its {_CONFIG_FILE} is not a JSON object ({error})") from error

    def setting(self, *names: str) -> Any:
        """A value that the config must have, under any of its `names`."""
        for name in names:
            if name in self.config:
                return self.config[name]
        raise self.unusable(f"its {_CONFIG_FILE} has no {names[0]}")

    def tensors(self, prefix: str = "") -> "Tensors":
        """The weights, by names without the `prefix` that a task model puts before its encoder."""
        safetensors = import_extra("safetensors", "hub", f"Loading {self.name}")
        try:
            with safetensors.safe_open(self._file(_WEIGHTS_FILE), "np") as file:
                stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise self.unusable(f"its {_WEIGHTS_FILE} cannot be read ({error})") from error
        return Tensors(self, {_usual_name(name, prefix): a for name, a in stored.items()})

    def unusable(self, reason: str) -> TpufitError:
        return TpufitError(
            "bad-checkpoint",
            f"{self.name} cannot be loaded: {reason}.",
            f"Pass a hub name or a folder with the {_CONFIG_FILE} and {_WEIGHTS_FILE} "
            "that save_pretrained writes.",
        )

    def _file(self, file: str) -> Path:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            if not (folder / file).is_file():
                raise self.unusable(f"the folder has no {file}")
            return folder / file
        if folder.exists() or self.name.startswith(("/", ".", "~")):
            raise self.unusable("there is no such folder")
        hub = import_extra("huggingface_hub", "hub", f"Downloading {self.name}")
        repository = self.name.removeprefix("hf://")
        try:
            return Path(hub.hf_hub_download(repository, file))
        except Exception as error:  # The types differ with the hub client and its HTTP library.
            raise TpufitError(
                "download-failed",
                f"{file} of {repository} could not be fetched from the Hugging Face hub: "
                f"{str(error).strip().splitlines()[0] if str(error).strip() else repr(error)}",
                f"Check the name. For a machine with no internet, run `hf download {repository} "
                "--local-dir FOLDER` elsewhere and pass that folder.",
            ) from error


class Tensors:
    """PyTorch tensors, handed out in the layout and order of Keras layers' weights."""

    def __init__(self, checkpoint: Checkpoint, arrays: dict[str, np.ndarray]) -> None:
        self._checkpoint, self._arrays = checkpoint, arrays

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            raise self._checkpoint.unusable(f"its {_WEIGHTS_FILE} has no tensor {name}")
        return self._arrays[name].astype(np.float32, copy=False)

    def dense(self, *names: str) -> list[np.ndarray]:
        """One Dense layer that computes all the named linear layers side by side."""
        kernel = np.concatenate([self[f"{name}.weight"] for name in names]).T
        return [kernel, np.concatenate([self[f"{name}.bias"] for name in names])]

    def kernel(self, name: str) -> np.ndarray:
        return self[f"{name}.weight"].transpose(2, 3, 1, 0)

    def norm(self, name: str) -> list[np.ndarray]:
        parts = ["weight", "bias"]
        if f"{name}.running_mean" in self:
            parts += ["running_mean", "running_var"]
        return [self[f"{name}.{part}"] for part in parts]

    def fill(self, model: keras.Model, weights_of: Callable[[str], list[np.ndarray]]) -> None:
        """Set every layer of `model` that has weights to `weights_of(its name)`."""
        for layer in model.layers:
            if not layer.weights:
                continue
            arrays = weights_of(layer.name)
            found, wanted = [a.shape for a in arrays], [tuple(w.shape) for w in layer.weights]
            if found != wanted:
                raise self._checkpoint.unusable(
                    f"{layer.name} is stored as {found}, but its config gives {wanted}"
                )
            layer.set_weights(arrays)


def _usual_name(name: str, prefix: str) -> str:
    """The first BERT checkpoints kept TensorFlow's names for the weights of a norm."""
    return name.removeprefix(prefix).replace(".gamma", ".weight").replace(".beta", ".bias")
