"""`Predictor`: predictions from a bundle."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpufit.console import Progress
from tpufit.data.columns import check_inputs, convert, unflatten
from tpufit.data.opening import open_inputs
from tpufit.data.raw_files import RawFiles
from tpufit.data.source import BatchLayout, Source
from tpufit.errors import TpufitError, check_count
from tpufit.features.spec import find_examples
from tpufit.files import PathLike
from tpufit.inference.bundle import JAX_PROGRAM_FILE, JAX_WEIGHTS_FILE, Bundle


class Predictor:
    """Runs an exported bundle.

    Example:
        predictor = tpufit.Predictor("bundle")
        predictor.predict(x), predictor.predict("photos/"), predictor.classes
    """

    def __init__(self, bundle: PathLike) -> None:
        from tpufit.inference.jax_runtime import JaxRuntime

        self.bundle = Bundle.open(bundle)
        self.classes = self.bundle.classes
        self.bundle.verify(JAX_PROGRAM_FILE, JAX_WEIGHTS_FILE)
        self._runtime = JaxRuntime(self.bundle.path)

    def predict(self, inputs: Any, *, batch_size: int = 32) -> Any:
        """The model's outputs, a row for each example of `inputs`: arrays, files or a folder."""
        source = self.open(inputs)
        check_inputs(source.columns, self.bundle.inputs)
        rows = min(check_count("batch_size", batch_size), source.examples or batch_size)
        parts = []
        with Progress("Predicting", source.examples, "examples") as progress:
            for batch in source.in_order(BatchLayout.whole(rows)):
                outputs = self._runtime.run(
                    {n: convert(n, batch.arrays[n], c.dtype) for n, c in self.bundle.inputs.items()}
                )
                parts.append({name: array[: batch.rows] for name, array in outputs.items()})
                progress.advance(batch.rows)
        whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return unflatten(whole, "outputs")

    def open(self, inputs: Any) -> Source:
        if isinstance(inputs, str | os.PathLike):
            inputs = [inputs]
        if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], str | os.PathLike):
            return self.raw_files([Path(path) for path in inputs])
        return open_inputs(inputs)

    def raw_files(self, paths: Sequence[Path]) -> RawFiles:
        spec = self.bundle.features
        if spec is None:
            raise TpufitError(
                "bad-data",
                f"{self.bundle.path} was trained on arrays, so it cannot read {paths[0]}.",
                "Pass arrays.",
            )
        files = [example for path in paths for example in find_examples(spec, path)]
        if not files:
            raise TpufitError("no-examples", f"{paths[0]} holds no images.", "Check the path.")
        return RawFiles(files, spec)
