"""The model as a pure function of weights and named inputs, at any batch size."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.export
import numpy as np

from tpufit.columns import Arrays, Column, flatten
from tpufit.console import say
from tpufit.errors import EXIT_NEGATIVE_VERDICT, TpufitError
from tpufit.inference.held_tpu import exact_device
from tpufit.inference.runtimes import first_line
from tpufit.models.interface import Network, widened
from tpufit.runtime.workarounds import for_one_call

_PLATFORMS = ("cpu", "cuda", "tpu")
# Convolutions and pooling need a sequence to be as long as their windows.
_LEAST_LENGTHS = (1, 8, 32)


@dataclasses.dataclass(frozen=True)
class Serving:
    """A model and the shapes that it is served at.

    Attributes:
        lengths: The least and most positions of a bucketed input; no most is None.
        one_length: All bucketed inputs have the same length.
        row_by_row: The model's code needs a known batch size, so it sees batches of one.
    """

    model: Network
    inputs: Mapping[str, Column]
    lengths: tuple[int, int | None] = (1, None)
    one_length: bool = False
    row_by_row: bool = False

    def weights(self) -> list[np.ndarray]:
        variables = itertools.chain(*self.model.weight_variables)
        return [widened(np.asarray(variable.value)) for variable in variables]

    def __call__(self, weights: list[Any], batch: dict[str, Any]) -> dict[str, Any]:
        if not self.row_by_row:
            return self._forward(weights, batch)
        rows = jax.vmap(lambda row: self._forward(weights, row))(
            {name: array[:, None] for name, array in batch.items()}
        )
        return {name: array.squeeze(1) for name, array in rows.items()}

    def run(self, batch: Arrays, weights: list[np.ndarray] | None = None) -> Arrays:
        # A new function each time, since JAX must not reuse a trace in another precision.
        forward = jax.jit(
            lambda weights, batch: self._forward(weights, batch),
            compiler_options=for_one_call(exact_device()),
        )
        outputs = forward(weights or self.weights(), batch)
        return {name: np.asarray(array) for name, array in outputs.items()}

    def symbolic_inputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        bucketed = sorted(name for name, column in self.inputs.items() if column.bucketed)
        symbols = {
            name: "length" if self.one_length or len(bucketed) == 1 else f"length{number}"
            for number, name in enumerate(bucketed)
        }
        least, most = self.lengths
        limits = [f"{symbol} >= {least}" for symbol in set(symbols.values()) if least > 1]
        limits += [f"{symbol} <= {most}" for symbol in set(symbols.values()) if most]
        scope = jax.export.SymbolicScope(limits)
        shapes = {}
        for name, column in self.inputs.items():
            sizes = [symbols[name], *column.shape[1:]] if column.bucketed else column.shape
            shape = jax.export.symbolic_shape(",".join(map(str, ["batch", *sizes])), scope=scope)
            shapes[name] = jax.ShapeDtypeStruct(shape, column.dtype)
        return shapes

    def _forward(self, weights: list[Any], batch: dict[str, Any]) -> dict[str, Any]:
        trainable = len(self.model.weight_variables[0])
        # Accelerators would otherwise multiply float32 matrices in fewer bits.
        with jax.default_matmul_precision("highest"):
            outputs = self.model.predict((weights[:trainable], weights[trainable:]), batch)
        return {name: widened(array) for name, array in flatten(outputs, "outputs").items()}


def export_program(model: Network, inputs: Mapping[str, Column]) -> tuple[Serving, Any]:
    """The most general way in which the model traces, and its program for CPU, CUDA and TPU.

    Weights are arguments: as constants they would slow every compile and cap the model at 2 GB.
    """
    first_error = None
    for serving in _ways_to_serve(model, inputs):
        try:
            exporter = jax.export.export(jax.jit(serving.__call__), platforms=_PLATFORMS)
            with _without_source_paths():
                exported = exporter(serving.weights(), serving.symbolic_inputs())
        except Exception as error:  # Tracing runs the user's layers, which may raise anything.
            first_error = first_error or error
            continue
        if serving.inputs != inputs:
            say(f"The model needs a known length, so the bundle takes {_describe(serving.inputs)}.")
        return serving, exported
    raise TpufitError(
        "export-platform",
        f"The model cannot be exported for CPU, CUDA and TPU: {str(first_error).strip()[:600]}",
        "Use only keras.ops or jax.numpy in custom layers, with no callbacks to Python.",
        EXIT_NEGATIVE_VERDICT,
    ) from first_error


def is_seed(array: Any) -> bool:
    return tuple(array.shape) == (2,) and array.dtype == "uint32"


def with_other_seeds(weights: list[Any]) -> list[Any]:
    return [array + 1 if is_seed(array) else array for array in weights]


@contextlib.contextmanager
def explaining_forward_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's layers may raise anything.
        raise TpufitError(
            "bad-model",
            f"The model cannot predict: {first_line(error)}",
            "Give it a call method that takes the inputs of the training data.",
        ) from error


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """A program would otherwise name the files of its tracebacks, and so the user's folders."""
    option = "jax_traceback_in_locations_limit"
    before = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _ways_to_serve(model: Network, inputs: Mapping[str, Column]) -> Iterator[Serving]:
    lengths = [column.shape[0] for column in inputs.values() if column.bucketed]
    for row_by_row in (False, True) if lengths else ():
        for most in (None, max(lengths)):
            for least in (least for least in _LEAST_LENGTHS if least <= min(lengths)):
                for one_length in (False, True) if len(lengths) > 1 else (False,):
                    yield Serving(model, inputs, (least, most), one_length, row_by_row)
    fixed = {name: Column(column.shape, column.dtype) for name, column in inputs.items()}
    yield Serving(model, fixed)
    yield Serving(model, fixed, row_by_row=True)


def _describe(inputs: Mapping[str, Column]) -> str:
    return ", ".join(map(str, inputs.values()))
