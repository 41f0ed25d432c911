"""The training state as plain arrays, and its way to and from a model's variables."""

from typing import Any, NamedTuple

import jax
import keras

from tpufit.program.initial_values import initial_value, put
from tpufit.runtime.deferred import source_of


class State(NamedTuple):
    """One entry for each variable, in the four groups that a Keras `train_step` takes."""

    trainable: list[Any]
    non_trainable: list[Any]
    optimizer: list[Any]
    metrics: list[Any]

    @property
    def weights(self) -> tuple[list[Any], list[Any]]:
        """What a forward pass needs. Unlike `model.weights`, it includes the dropout seeds."""
        return self.trainable, self.non_trainable


def variables_of(model: keras.Model) -> State:
    return State(
        list(model.trainable_variables),
        list(model.non_trainable_variables),
        list(model.optimizer.variables),
        list(model.metrics_variables),
    )


def abstract(variables: Any, shardings: Any = None) -> Any:
    """The shapes, dtypes and shardings of `variables`, with no values."""

    def describe(variable: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding)

    return jax.tree.map(describe, variables, *([shardings] if shardings else []))


def write_variables(variables: Any, values: Any) -> None:
    jax.tree.map(lambda variable, value: variable.assign(value), variables, values)


def read_variables(
    variables: Any, shardings: Any, placed: Any = None, *, donating: bool = True
) -> Any:
    """Move the variables' values to their shardings and return them; deferred ones start there.

    A value that is still its entry in `placed` is kept. When `donating`, any other is copied,
    since its buffer may be shared with something that must outlive the next step.
    """

    def read(variable: Any, sharding: Any, known: Any = None) -> jax.Array:
        if source_of(variable) is not None:
            return variable.assign(initial_value(variable, sharding))
        if variable.value is known:
            return known
        return variable.assign(put(variable.value, sharding, may_alias=not donating))

    return jax.tree.map(read, variables, shardings, *([placed] if placed else []))
