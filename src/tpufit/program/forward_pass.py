"""Change how a model's forward pass is computed, under whichever `train_step` calls it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import keras

from tpufit.runtime.keras_internals import get_mask, set_mask


class Pass(NamedTuple):
    """All that a forward pass gives, as plain arrays."""

    outputs: Any
    masks: list[Any]
    non_trainable: list[Any]
    losses: list[Any]


# Both go from the non-trainable variables and the inputs to a `Pass`.
Forward = Callable[[list[Any], Any], Pass]
Strategy = Callable[[Forward, list[Any], Any], Pass]


def pure_forward(call: Any, trainable: list[Any], **keywords: Any) -> Forward:
    """`call`, a model's `stateless_call`, with the masks of its outputs made explicit."""

    def forward(non_trainable: list[Any], inputs: Any) -> Pass:
        outputs, changed, losses = call(
            trainable, non_trainable, *inputs, return_losses=True, **keywords
        )
        return Pass(outputs, [*map(get_mask, jax.tree.leaves(outputs))], [*changed], [*losses])

    return forward


@contextlib.contextmanager
def computed_by(model: keras.Model, strategy: Strategy) -> Iterator[None]:
    """Within the block, `model.stateless_call` goes through `strategy`."""
    inner, replaced = model.stateless_call, vars(model).get("stateless_call")

    def stateless_call(
        trainable_variables: Any,
        non_trainable_variables: Any,
        *inputs: Any,
        return_losses: bool = False,
        **keywords: Any,
    ) -> Any:
        forward = pure_forward(inner, trainable_variables, **keywords)
        outputs, masks, changed, losses = strategy(forward, [*non_trainable_variables], inputs)
        for output, mask in zip(jax.tree.leaves(outputs), masks, strict=True):
            set_mask(output, mask)
        return (outputs, changed, losses) if return_losses else (outputs, changed)

    vars(model)["stateless_call"] = stateless_call
    try:
        yield
    finally:
        del vars(model)["stateless_call"]
        if replaced is not None:
            vars(model)["stateless_call"] = replaced
