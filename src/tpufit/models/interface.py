"""What the layers above know of a model: its state, and pure functions of that state.

A batch is a flat dict of arrays, named as in `tpufit.columns`.
"""

import abc
import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from tpufit.columns import Column
from tpufit.errors import TpufitError, option
from tpufit.inference.base_model import Base

REDUCED_PRECISIONS = ("mixed_bfloat16", "mixed_float16", "bfloat16", "float16")

# A mixed batch also has partner/y and partner/sample_weight, and their share of the loss.
PARTNER, PARTNER_SHARE = "partner", "partner share"

# The scope of a batch normalisation that is no layer of its own.
BATCH_STATISTICS = "batch_statistics"

Batch = dict[str, Any]
Logs = dict[str, jax.Array]
# The trainable arrays, then the others that a forward pass needs, dropout's seeds among them.
Weights = tuple[list[Any], list[Any]]


class State(NamedTuple):
    """All that a step changes, with one entry for each variable.

    Between steps, an array that its devices cannot share evenly is padded with zeros.

    Attributes:
        averaged: Moving averages of weights. A `Program` keeps them, and a model never sees them.
    """

    trainable: list[Any]
    non_trainable: list[Any]
    optimizer: list[Any]
    metrics: list[Any]
    averaged: tuple[Any, ...] = ()

    @property
    def weights(self) -> Weights:
        return self.trainable, self.non_trainable


class Pass(NamedTuple):
    """All that a forward pass gives: outputs, their masks, changed state and added losses."""

    outputs: Any
    masks: list[Any]
    non_trainable: list[Any]
    losses: list[Any]


# From the non-trainable arrays and the inputs to a pass.
Forward = Callable[[list[Any], Any], Pass]
# Another way to compute the same pass, such as in parts.
Strategy = Callable[[Forward, list[Any], Any], Pass]


class Layer(NamedTuple):
    """A part of a model. Its operations are traced under a JAX scope of this `name`.

    Attributes:
        resamples: It rotates, zooms or warps its input, which a TPU does slowly.
        is_stateful: It begins each batch with the state in which it ended the one before.
        pools_rows: It is a batch normalisation, which may take its statistics of a microbatch.
    """

    name: str
    kind: str
    resamples: bool = False
    is_stateful: bool = False
    pools_rows: bool = False


class Part(NamedTuple):
    """A layer or module with its own variables or arrays, by their names within it.

    Attributes:
        kind: A Keras layer's class.
        is_named: Its name was chosen, and so is the same in another build.
        is_learnt: False for a module that has only buffers.
    """

    name: str
    kind: str
    tensors: dict[str, Any]
    is_named: bool = True
    is_learnt: bool = True


class FoundBase(NamedTuple):
    """The pretrained model under a model's adapters.

    Attributes:
        folder: Where its files are, if it has any.
        tensors: By a non-trainable variable's position, the tensors there that it consists of.
    """

    base: Base
    folder: Path | None
    tensors: dict[int, list[str]]


def is_of_base(variable: Any) -> bool:
    """No step changes such a variable, and it may be far too large for a second copy."""
    return getattr(variable, "is_of_base", False)


class Network(abc.ABC):
    """A model that can predict.

    Attributes:
        native: The object that callbacks and users hold. Its variables keep the state between
            calls of `fit`; within one, the state is written to them only when someone can look.
        versions: Of the frameworks that it is written in.
        changed_by_predict: The variables that the last trace of `predict` would have changed.
    """

    native: Any
    changed_by_predict: Sequence[Any] = ()
    versions: dict[str, str]

    @property
    @abc.abstractmethod
    def weight_variables(self) -> Weights:
        """Each has a `shape`, a `dtype`, a `path` of layer names and a `value`."""

    @property
    @abc.abstractmethod
    def layers(self) -> list[Layer]:
        """Every layer, at any depth."""

    @abc.abstractmethod
    def predict(self, weights: Weights, batch: Batch) -> Any:
        """The outputs that users get."""

    @abc.abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Set the variables, and whatever the model derives from them."""

    @abc.abstractmethod
    def computing_in(self, precision: str) -> contextlib.AbstractContextManager[None]:
        """Within the block, traces use "float32" or "mixed_bfloat16"."""

    @abc.abstractmethod
    def write_native_files(
        self, bundle: Path, config: Any, verify: Callable[["Network"], float]
    ) -> dict[str, float]:
        """Add the framework's own files to a bundle, and return the checks that they passed.

        Args:
            config: What `Model.architecture` gave when the model was trained.
            verify: Gives the difference of a reloaded model, or raises if that is too large.
        """


class Architecture(NamedTuple):
    """What a run keeps so that its model can be rebuilt without the job.

    Attributes:
        config: JSON that rebuilds the model, if it has any.
        snapshot: A pickle that does, if it could be made.
        snapshot_versions: The versions that can read the snapshot, and compare `code_checksums`.
        losses: The name and `from_logits` of the loss, by output: "" stands for all of them.
    """

    config: dict[str, Any] | None
    snapshot: bytes | None
    snapshot_versions: dict[str, str]
    losses: dict[str, tuple[str, bool]]


class Model(Network):
    """A network with a loss, an optimizer and metrics.

    Attributes:
        variables: Their shapes are known before any has a value.
        precision: What it computes in.
        microbatch_obstacle: Why its step cannot be computed in parts, if it cannot.
        mixing_obstacle: Why its loss cannot be taken with a partner's labels too, if it cannot.
        predicts_numbers: Whether every loss is an error in amounts, such as the squared one.
        has_own_average: Whether the optimizer keeps a moving average of the weights.
        has_sparse_labels: Whether the loss takes a class index for each pixel or token.
        has_own_evaluation, has_own_prediction: Whether `test` or `predict` is more than `forward`.
        has_own_reset: Whether `fresh_metrics` reads or changes the present state.
        reads_settings: Whether a new trace sees what has changed in `settings`.
        can_save_itself: Whether `native.save` works.
        ignored_label: If there is one, a row with only this in `y` changes no loss or metric.
        loss_is_mean_over_tokens: Whether it is a language model that gives that mean itself.
        scheduled_place: Which of the optimizer's arrays a schedule on the host sets, if any.
    """

    variables: State
    precision: str
    microbatch_obstacle: TpufitError | None
    mixing_obstacle: str | None
    predicts_numbers: bool
    has_own_average: bool
    has_sparse_labels: bool
    has_own_evaluation: bool
    has_own_prediction: bool
    has_own_reset: bool
    reads_settings = True
    can_save_itself = True
    ignored_label: int | None = None
    loss_is_mean_over_tokens = False
    scheduled_place: int | None = None

    # Pure functions

    @abc.abstractmethod
    def update(self, state: State, batch: Batch, strategy: Strategy | None) -> tuple[State, Logs]:
        """One optimizer step."""

    @abc.abstractmethod
    def loss_is_mean_over_rows(self, state: State, batch: Batch) -> bool:
        """Whether the gradient of a batch is the weighted mean of its parts' gradients."""

    def terms_in_loss(self, batch: Batch) -> Any:
        """The weight of a part in that mean: its rows or, for a language model, its tokens."""
        return len(jax.tree.leaves(batch)[0])

    @abc.abstractmethod
    def gradients(
        self, state: State, batch: Batch, strategy: Strategy | None
    ) -> tuple[list[Any], State, Logs]:
        """The first half of `update`. The state has new metrics and non-trainable arrays."""

    @abc.abstractmethod
    def apply_gradients(self, state: State, gradients: list[Any]) -> State:
        """The second half of `update`."""

    @abc.abstractmethod
    def tracing_a_part(self, share: float) -> contextlib.AbstractContextManager[None]:
        """Within the block, a pass sees `share` of a batch's rows and estimates its losses."""

    @abc.abstractmethod
    def smoothing_labels(self, amount: float) -> contextlib.AbstractContextManager[None]:
        """Within the block, the loss spreads this share of each label over all the classes."""

    @abc.abstractmethod
    def forward(self, weights: Weights, batch: Batch) -> Pass:
        """A pass with training off. Here and below, an unchanged array is returned itself."""

    @abc.abstractmethod
    def predict_and_change(self, weights: Weights, batch: Batch) -> tuple[Any, list[Any]]:
        """`predict`, and the non-trainable arrays after it."""

    @abc.abstractmethod
    def adds_batch_losses(self, passed: Pass) -> bool:
        """Whether the losses of `passed` depend on its rows, so that none can be cut from it."""

    @abc.abstractmethod
    def score(self, state: State, batch: Batch, passed: Pass) -> tuple[State, Logs]:
        """The state with new metric arrays, and their results, after a `forward` pass."""

    @abc.abstractmethod
    def test(self, state: State, batch: Batch) -> tuple[State, Logs]:
        """`forward` and `score` in one."""

    # Between the state and the variables

    @abc.abstractmethod
    def read(
        self, variables: Any, shardings: Any, placed: Any = None, *, donating: bool = True
    ) -> Any:
        """The values of a nest of variables, moved to their shardings; new ones start there.

        A value that is still its entry in `placed` is kept. When `donating`, any other is copied,
        since its buffer may be shared with something that must outlive the next step.
        """

    @abc.abstractmethod
    def write(self, state: State) -> None:
        """Set the variables of the groups that `state` has."""

    @abc.abstractmethod
    def start_from(self, values: Iterable[tuple[Any, np.ndarray]]) -> None:
        """Give these variables initial values, which stay on the host until they are `read`."""

    @abc.abstractmethod
    def offer(self, state: State) -> None:
        """`write`, but only if a callback asks for the model before `withdraw`."""

    @abc.abstractmethod
    def withdraw(self) -> bool:
        """End the offer, and tell whether it was taken up."""

    @abc.abstractmethod
    def whole_weights_on_host(self) -> contextlib.AbstractContextManager[None]:
        """Let callbacks get and set the weights of a model that no one device could hold."""

    @abc.abstractmethod
    def fresh_metrics(self) -> list[np.ndarray]:
        """The metric arrays at the start of an epoch."""

    @abc.abstractmethod
    def results(self, state: State, last: Logs) -> Logs:
        """The logs of a whole epoch or evaluation, whose `last` step left `state`.

        It may `write` that state.
        """

    @abc.abstractmethod
    def finalize(self) -> None:
        """Let the optimizer settle the variables at the end, as with its moving average."""

    @abc.abstractmethod
    def given_learning_rate(self) -> float | None:
        """The constant rate of an optimizer that has not trained yet."""

    @abc.abstractmethod
    def given_learning_rates(self) -> list[float | None]:
        """The same for each optimizer, where parts of the model have their own."""

    @abc.abstractmethod
    def set_learning_rate(self, rate: float, part: int) -> None: ...

    @abc.abstractmethod
    def was_reconfigured(self) -> bool:
        """Whether someone has since compiled the model, or changed which variables train."""

    @abc.abstractmethod
    def own_functions(self) -> tuple[Any, Any]:
        """The framework's training and test function, which a callback replaces to trace anew."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """By name, the plain Python attributes that a trace may take for constants."""

    @abc.abstractmethod
    def copied_weights(self) -> list[bytes]:
        """What layers have derived from their weights, and a trace takes for constants."""

    @abc.abstractmethod
    def attach_history(self, history: dict[str, list[Any]]) -> None:
        """Show `history` where code that was written for the framework looks for it."""

    def schedule_at(self, step: int, epoch: int, history: Any) -> np.ndarray:
        """The array at `scheduled_place` for the next step.

        It follows from the steps and epochs that are done and from their `history` alone.
        """
        raise NotImplementedError

    def scheduled(self, state: State, step: int, epoch: int, history: Any) -> State:
        """The state with that array in its place."""
        if (place := self.scheduled_place) is None:
            return state
        optimizer = list(state.optimizer)
        optimizer[place] = put(self.schedule_at(step, epoch, history), optimizer[place].sharding)
        return state._replace(optimizer=optimizer)

    def require_length(self, epochs: int, steps_per_epoch: int | None) -> None:
        """Refuse a job that would outlast the schedule."""

    def state_dict(self) -> dict[str, Any]:
        """The weights as torch tensors."""
        message = "The model is a Keras model, which has no state_dict."
        raise TpufitError("bad-argument", message, "Use run.model.get_weights().")

    @property
    def steps_per_execution(self) -> int | None:
        """The steps of a call that the user asked for. Keras's default, 1, is no request."""
        steps = getattr(self.native, "steps_per_execution", 1)
        return int(steps) if isinstance(steps, int | np.integer) and steps > 1 else None

    @property
    def stop_training(self) -> bool:
        """Callbacks set it."""
        return bool(self.native.stop_training)

    @stop_training.setter
    def stop_training(self, value: bool) -> None:
        self.native.stop_training = value

    @property
    def stop_evaluating(self) -> bool:
        return bool(self.native.stop_evaluating)

    @stop_evaluating.setter
    def stop_evaluating(self, value: bool) -> None:
        self.native.stop_evaluating = value

    # Descriptions

    @property
    @abc.abstractmethod
    def parameter_count(self) -> int: ...

    def base(self) -> FoundBase | None:
        """None without adapters. The first call reads all the frozen weights."""
        return None

    @abc.abstractmethod
    def parts(self) -> list[Part]:
        """The layers that have weights. Random seeds are none."""

    @abc.abstractmethod
    def head(self, columns: Mapping[str, Column], rows: int) -> list[Any]:
        """The variables of the last layer before each output."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """As JSON, what must stay the same for a run to continue, beside the variables' shapes."""

    @abc.abstractmethod
    def code_checksums(self) -> dict[str, str]:
        """By what a warning would call them, digests of the parts that a run may continue after."""

    @abc.abstractmethod
    def architecture(self, inputs: Mapping[str, Column]) -> Architecture:
        """`inputs` are those that a bundle will take."""

    @abc.abstractmethod
    def under_names(self, known: Iterable[str], logs: dict[str, Any]) -> dict[str, Any]:
        """`logs`, with automatic names as an earlier build of the model had them."""


def cannot_smooth(reason: str) -> TpufitError:
    return TpufitError(
        "bad-argument",
        f"{option('label_smoothing')} changes a cross entropy of classes or tags, but {reason}.",
        "Leave it out. A loss of your own can smooth its labels itself.",
    )


def abstract(variables: Any, shardings: Any = None) -> Any:
    """The shapes, dtypes and shardings of `variables`, with no values."""

    def describe(variable: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
        shape = padded_shape(variable.shape, sharding)
        return jax.ShapeDtypeStruct(shape, variable.dtype, sharding=sharding)

    return jax.tree.map(describe, variables, *([shardings] if shardings else []))


def array_bytes(shape: Sequence[int], dtype: Any) -> int:
    return math.prod(shape) * jnp.dtype(dtype).itemsize


def total_bytes(arrays: Any) -> int:
    """Of a tree of variables, arrays or their abstract forms, over all devices."""
    return sum(array_bytes(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arrays))


def padded_shape(shape: Sequence[int], sharding: Any) -> tuple[int, ...]:
    """With the axis that `sharding` splits rounded up, since JAX holds only equal shards."""
    lengths = list(shape)
    for axis, name in enumerate(getattr(sharding, "spec", ())):
        lengths[axis] += -lengths[axis] % sharding.mesh.size if name else 0
    return tuple(lengths)


def with_padding(array: Any, sharding: Any) -> Any:
    shape = padded_shape(np.shape(array), sharding)
    if shape == np.shape(array):
        return array
    widths = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
    return (jnp if isinstance(array, jax.Array) else np).pad(array, widths)


def without_padding(array: Any, shape: Sequence[int]) -> Any:
    return array if array.shape == tuple(shape) else array[tuple(map(slice, shape))]


def put(value: Any, sharding: Any, *, may_alias: bool = False) -> jax.Array:
    """Lay out `value`, which is global already or the same in every process."""
    value = with_padding(value, sharding)
    if sharding.is_fully_addressable or not getattr(value, "is_fully_addressable", True):
        return jax.device_put(value, sharding, may_alias=may_alias)
    # device_put would send the whole value to every other process, only to compare it.
    whole = np.asarray(value)
    return jax.make_array_from_callback(whole.shape, sharding, lambda part: np.array(whole[part]))


def to_host(arrays: Any) -> Any:
    """NumPy copies of device arrays, also of those that other hosts hold a part of."""

    def fetch(array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.array(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(fetch, arrays)


def widened(array: Any) -> Any:
    return array.astype("float32") if array.dtype.name in REDUCED_PRECISIONS else array
