"""The few things tpufit needs from Keras that have no public API. Tests cover each."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask as get_keras_mask
from keras.src.backend.common.masking import set_keras_mask as set_keras_mask
from keras.src.initializers.random_initializers import compute_fans

from tpufit.models.interface import widened

# What a callback calls before it looks at its model, by the version of Keras.
_SYNC_METHODS = ("jax_state_sync", "state_sync")


def keras_is_before(major: int, minor: int) -> bool:
    return tuple(map(int, keras.version().split(".")[:2])) < (major, minor)


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """The model and every layer inside it, at any depth."""
    return list(model._flatten_layers())


def layers_in_order(layer: keras.Layer) -> list[keras.Layer]:
    """`all_layers` from the input on. Keras lists those of a nested model backwards."""
    inner = layer._flatten_layers(include_self=False, recursive=False)
    found = [layer, *(each for child in inner for each in layers_in_order(child))]
    return list({id(each): each for each in found}.values())


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Those of no layer inside it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def fans(initializer: keras.initializers.VarianceScaling, shape: tuple[int, ...]) -> Any:
    """The inputs and the outputs of a unit, as `initializer` counts them in `shape`."""
    axes = {name: value for name, value in vars(initializer).items() if name.endswith("put_axes")}
    return compute_fans(shape, **axes)


def graph_steps(graph: keras.Function) -> list[Any]:
    """Each step's operation and arguments, then the outputs. Tensors are given as numbers."""
    numbers: dict[int, str] = {}

    def numbered(value: Any) -> Any:
        if isinstance(value, keras.KerasTensor):
            return numbers.setdefault(id(value), f"#{len(numbers)}")
        if isinstance(value, dict):  # Its keys may be automatic names.
            return [numbered(item) for item in value.values()]
        return [*map(numbered, value)] if isinstance(value, list | tuple) else value

    places = {id(operation): place for place, operation in enumerate(graph.operations)}
    levels = sorted(graph._nodes_by_depth.items(), reverse=True)
    steps = [
        [places[id(n.operation)], n.arguments.args, n.arguments.kwargs, n.outputs]
        for _, nodes in levels
        for n in nodes
    ]
    return list(numbered([graph.inputs, steps, graph.outputs]))


def build_for_training(model: keras.Model, batch: Any) -> None:
    """Create the variables of the model, its metrics and its optimizer from a batch's shapes."""
    model._symbolic_build(data_batch=batch)


def loss_tracker(model: keras.Model) -> keras.Metric:
    return model._loss_tracker


def rate_or_schedule(optimizer: keras.Optimizer) -> Any:
    """The variable, or the schedule whose present value `learning_rate` would compute."""
    return optimizer._learning_rate


def offer_state(model: keras.Model, write: Callable[[], None]) -> None:
    """Have Keras call `write` if, and only if, a callback asks for the model."""

    def take_up() -> None:
        withdraw_state(model)
        write()

    vars(model).update(dict.fromkeys(_SYNC_METHODS, take_up))


def withdraw_state(model: keras.Model) -> bool:
    """End the offer, and tell whether a callback took it up."""
    still_open = [vars(model).pop(name, None) for name in _SYNC_METHODS]
    return not any(still_open)


def overrides(instance: Any, base: type, *methods: str) -> bool:
    """Whether any of `methods` differs from the one in `base`, by subclass or by assignment."""
    return any(
        name in vars(instance) or getattr(type(instance), name) is not getattr(base, name)
        for name in methods
    )


def mode(model: keras.Model, *, training: bool) -> dict[str, bool]:
    """The keyword that turns training on or off, for models whose `call` takes it."""
    return {"training": training} if model._call_has_training_arg else {}


def compiled_losses(model: keras.Model) -> list[Any]:
    """The `Loss` object of each output of a built model."""
    flat = getattr(model._compile_loss, "_flat_losses", None) or []
    return [entry.loss for entry in flat]


@contextlib.contextmanager
def wrapping_loss(model: keras.Model, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have Keras's steps call `wrapper(loss, x, y, outputs, sample_weight=, training=)`."""
    vars(model)["_compute_loss"] = functools.partial(wrapper, model._compute_loss)
    try:
        yield
    finally:
        del vars(model)["_compute_loss"]


def update_metrics(
    model: keras.Model, metrics: list[Any], loss: Any, x: Any, y: Any, outputs: Any, weights: Any
) -> tuple[dict[str, Any], list[Any]]:
    """The end of Keras's own `train_step`: the logs and the new metric variables."""
    logs, metrics = model._update_metrics_variables(metrics, loss, x, y, outputs, weights)
    return {**logs}, list(metrics)


@contextlib.contextmanager
def metrics_in_float32(model: keras.Model) -> Iterator[None]:
    """Keras's accuracies compare classes in the outputs' dtype, and bfloat16 has 256 of them."""
    if (metrics := model._compile_metrics) is None or "update_state" in vars(metrics):
        yield
        return
    update = metrics.update_state

    def wide(output: Any) -> Any:
        if (result := output if output is None else widened(output)) is not output:
            set_keras_mask(result, get_keras_mask(output))
        return result

    def update_state(y_true: Any, y_pred: Any, *weights: Any, **named: Any) -> Any:
        return update(y_true, keras.tree.map_structure(wide, y_pred), *weights, **named)

    vars(metrics)["update_state"] = update_state
    try:
        yield
    finally:
        del vars(metrics)["update_state"]


def automatic_names() -> list[str]:
    """The stems, such as "dense" or "auc", that Keras has made names from in this process."""
    return list(global_state.get_global_attribute("object_name_uids") or ())


def name_count_reset() -> Callable[[], None]:
    """A function that gives back the automatic names that are made from now on."""
    before = copy.copy(global_state.get_global_attribute("object_name_uids"))
    return lambda: global_state.set_global_attribute("object_name_uids", before)


@contextlib.contextmanager
def keeping_name_counts() -> Iterator[None]:
    """Give back the automatic layer names that the block uses, so the next build gets the same."""
    before = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", copy.copy(before))
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", before)


@contextlib.contextmanager
def keeping_global_seed() -> Iterator[None]:
    """Undo what `set_random_seed` does to Keras itself."""
    with contextlib.ExitStack() as restoring:
        for name in ("global_random_seed", "global_seed_generator"):
            before = global_state.get_global_attribute(name)
            restoring.callback(global_state.set_global_attribute, name, before)
        yield


@contextlib.contextmanager
def activity_losses_of_a_part(model: keras.Model, share: float) -> Iterator[None]:
    """Make the activity losses of `share` of a batch's rows an estimate of the whole batch's.

    Before 3.14, Keras sums an activity regularizer over the batch; since then it takes the mean.
    """
    layers = all_layers(model) if keras_is_before(3, 14) else []
    originals = [(layer, r) for layer in layers if (r := layer.activity_regularizer) is not None]
    for layer, regularizer in originals:
        vars(layer)["activity_regularizer"] = functools.partial(_scaled, regularizer, 1 / share)
    try:
        yield
    finally:
        for layer, regularizer in originals:
            vars(layer)["activity_regularizer"] = regularizer


def _scaled(regularizer: Any, factor: float, output: Any) -> Any:
    return factor * regularizer(output)
