"""`Predictor`: predictions from a bundle, or the mean of several."""

import os
from collections.abc import Sequence
from typing import Any

from tpufit.data.columns import unflatten
from tpufit.errors import TpufitError
from tpufit.features.spec import gives_several_rows
from tpufit.files import PathLike, explaining_os_errors
from tpufit.inference.bundle import Bundle
from tpufit.inference.ensemble import Ensemble
from tpufit.inference.opening import open_examples


class Predictor:
    """Runs an exported bundle, or several, whose outputs it averages.

    Example:
        predictor = tpufit.Predictor("bundle")
        predictor.predict(x), predictor.predict("photos/"), predictor.classes

    Args:
        runtime: "onnx", "jax" or "keras"; by default the best that is installed.
        device: "cpu", "gpu" or "tpu", which is then required; by default the best there is.

    Attributes:
        runtime, device: What was chosen.
        classes: The class names in the order of the outputs, or None.
    """

    def __init__(
        self, bundle: PathLike | Sequence[PathLike], *, runtime: str = "auto", device: str = "auto"
    ) -> None:
        paths = [bundle] if isinstance(bundle, str | os.PathLike) else bundle
        if not isinstance(paths, list | tuple) or not paths:
            raise TpufitError(
                "bad-argument", f"bundle is {bundle!r:.200}.", "Pass a folder or a list of folders."
            )
        self._ensemble = Ensemble([Bundle.open(path) for path in paths], runtime, device)
        self._ensemble.start()
        self.classes = self._ensemble.bundle.classes
        self.runtime, self.device = self._ensemble.runtime, self._ensemble.device

    def __repr__(self) -> str:
        return f"<Predictor {self._ensemble.bundle.path}: {self.runtime} on {self.device}>"

    def predict(
        self,
        inputs: Any,
        *,
        batch_size: int | None = None,
        flip: bool = False,
        on_bad: str = "stop",
    ) -> Any:
        """The model's outputs, nested as it gives them, with a row for each example in order.

        Args:
            inputs: Arrays, a packed dataset, a file, a folder, a table, or a list of files or,
                for a text model, of texts.
            flip: Average with the prediction for the mirror image.
            on_bad: "default" gives an unreadable example the mean of the other predictions.
        """
        spec = self._ensemble.bundle.features
        if spec and gives_several_rows(spec) and isinstance(inputs, str | os.PathLike):
            raise TpufitError(
                "bad-data",
                f"Each record of {inputs} is several rows to this model.",
                f"Run: tpufit predict {self._ensemble.bundle.path} {inputs}",
            )
        with explaining_os_errors():
            examples = [open_examples(inputs, group.bundle) for group in self._ensemble.groups]
        outputs, _ = self._ensemble.predict(examples, batch_size, flip, on_bad)
        return unflatten(outputs, "outputs")
