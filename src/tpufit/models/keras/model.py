"""A Keras model behind the interface of `tpufit.models`. Its own steps do the computing."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from tpufit.columns import ROLES, Column, to_keras, unflatten, with_roles
from tpufit.errors import TpufitError
from tpufit.findings import GATHERING_LAYERS
from tpufit.inference.held_tpu import exact_device
from tpufit.models.interface import (
    PARTNER,
    PARTNER_SHARE,
    REDUCED_PRECISIONS,
    Architecture,
    Batch,
    Forward,
    Layer,
    Logs,
    Model,
    Network,
    Part,
    Pass,
    State,
    Strategy,
    Weights,
    to_host,
)
from tpufit.models.keras import deferred, description, hooks, internals, layer_weights, saving
from tpufit.models.keras.internals import all_layers, compiled_losses, overrides
from tpufit.models.keras.smoothing import smoothed_losses

_ROW_BY_ROW = ("entropy", "mean_", "hinge", "huber", "log_cosh", "poisson", "kl_div", "cosine")
_OF_AMOUNTS = ("mean_squared", "meansquared", "mean_absolute", "huber", "log_cosh")


class KerasNetwork(Network):
    native: keras.Model

    def __init__(self, native: keras.Model) -> None:
        self.native, self.versions = native, {"keras": keras.__version__}

    @property
    def weight_variables(self) -> Weights:
        return list(self.native.trainable_variables), list(self.native.non_trainable_variables)

    @property
    def layers(self) -> list[Layer]:
        return [
            Layer(
                layer.name,
                kinds[0],
                not GATHERING_LAYERS.isdisjoint(kinds),
                getattr(layer, "stateful", False) is True,
                pools_rows="BatchNormalization" in kinds,
            )
            for layer in all_layers(self.native)[1:]
            if (kinds := [kind.__name__ for kind in type(layer).__mro__])
        ]

    def predict(self, weights: Weights, batch: Batch) -> Any:
        outputs, after = self.predict_and_change(weights, batch)
        pairs = zip(self.weight_variables[1], weights[1], after, strict=True)
        self.changed_by_predict = [variable for variable, old, new in pairs if new is not old]
        return outputs

    def predict_and_change(self, weights: Weights, batch: Batch) -> tuple[Any, list[Any]]:
        outputs, after = self.native.predict_step(
            tuple(map(list, weights)), (unflatten(batch, "x"),)
        )
        return outputs, list(after)

    def load_weights(self, weights: Weights) -> None:
        _assign(self.weight_variables, weights)
        self._derive_from_weights()

    def _derive_from_weights(self) -> None:
        for layer in self._copying_layers():
            layer.finalize_state()

    def _copying_layers(self) -> list[keras.layers.Normalization]:
        """These compute with copies of their weights."""
        layers = all_layers(self.native)
        return [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]

    @contextlib.contextmanager
    def computing_in(self, precision: str) -> Iterator[None]:
        replaced = REDUCED_PRECISIONS if precision == "float32" else ("float32",)
        layers = [layer for layer in all_layers(self.native) if layer.dtype_policy.name in replaced]
        policies = [layer.dtype_policy for layer in layers]
        try:
            for layer in layers:
                layer.dtype_policy = precision
            yield
        finally:
            for layer, before in zip(layers, policies, strict=True):
                layer.dtype_policy = before

    def write_native_files(
        self, bundle: Path, config: Any, verify: Callable[[Network], float]
    ) -> dict[str, float]:
        difference = saving.write_keras_file(
            bundle, self.native, config, lambda loaded: verify(KerasNetwork(loaded))
        )
        return {} if difference is None else {"keras": difference}


def _with_wide_metrics(step: Callable[..., Any]) -> Any:
    @functools.wraps(step)
    def wrapped(self: "KerasModel", *arguments: Any, **named: Any) -> Any:
        with internals.metrics_in_float32(self.native):
            return step(self, *arguments, **named)

    return wrapped


class KerasModel(KerasNetwork, Model):
    """Making one creates the variables of `native`, its metrics and its optimizer."""

    def __init__(self, native: keras.Model, columns: Mapping[str, Column], rows: int) -> None:
        super().__init__(native)
        internals.build_for_training(native, to_keras(batch_shapes(columns, rows)))
        self._optimizer, self._tracker = native.optimizer, internals.loss_tracker(native)
        self._optimizers = hooks.inner_optimizers(native.optimizer)
        self.variables = State(
            *self.weight_variables, list(native.optimizer.variables), list(native.metrics_variables)
        )
        self.precision = precision_of(native)
        self.microbatch_obstacle = _microbatch_obstacle(native)
        losses = [repr(getattr(loss, "fn", loss)).lower() for loss in compiled_losses(native)]
        self.has_sparse_labels = any("sparse" in loss for loss in losses)
        self.predicts_numbers = bool(losses) and all(
            any(word in loss for word in _OF_AMOUNTS) for loss in losses
        )
        own_step = f"{type(native).__name__} has a training step of its own"
        self.mixing_obstacle = own_step if self.microbatch_obstacle else None
        self.has_own_average = any(optimizer.use_ema for optimizer in self._optimizers)
        self.has_own_reset = hooks.has_own_reset(native)
        self.has_own_evaluation = self._overrides("test_step", "compute_loss_and_updates")
        self.has_own_prediction = self._overrides("predict_step")

    @_with_wide_metrics
    def update(self, state: State, batch: Batch, strategy: Strategy | None) -> tuple[State, Logs]:
        with self._computed_by(strategy), self._with_partners(batch):
            data = to_keras(self._adapted(batch))
            result = self.native.train_step(tuple(map(list, _groups(state))), data)
        try:
            logs, groups = result
            trainable, others, optimizer, metrics = map(list, groups)
            changed = State(trainable, others, optimizer, metrics)
            # A custom step may widen a dtype, which would otherwise force a second compile.
            changed = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), changed, state)
            return changed, hooks.flat_logs(logs)
        except (TypeError, ValueError) as error:
            raise TpufitError(
                "bad-model",
                f"{type(self.native).__name__}.train_step did not return (logs, state): {error}",
                "On JAX, train_step(self, state, data) returns a dict and the four variable lists.",
            ) from error

    def loss_is_mean_over_rows(self, state: State, batch: Batch) -> bool:
        if self._overrides("compute_loss", "compute_metrics"):
            return False
        if not all(map(_is_plain_mean, compiled_losses(self.native))):
            return False
        mode = internals.mode(self.native, training=True)
        forward = _pure_forward(self.native.stateless_call, state.trainable, mode)
        passed = jax.eval_shape(forward, state.non_trainable, (unflatten(batch, "x"),))
        return all(mask is None for mask in passed.masks)

    @_with_wide_metrics
    def gradients(
        self, state: State, batch: Batch, strategy: Strategy | None
    ) -> tuple[list[Any], State, Logs]:
        x, y, weights = (unflatten(batch, role) for role in ROLES)
        gradient_of = jax.grad(self.native.compute_loss_and_updates, has_aux=True)
        with self._computed_by(strategy), self._with_partners(batch):
            gradients, (loss, outputs, others, metrics) = gradient_of(
                *(*state.weights, state.metrics, x, y, weights),
                training=True,
                optimizer_variables=state.optimizer,
            )
        logs, metrics = internals.update_metrics(self.native, metrics, loss, x, y, outputs, weights)
        state = state._replace(non_trainable=[*others], metrics=metrics)
        return [*gradients], state, hooks.flat_logs(logs)

    def apply_gradients(self, state: State, gradients: list[Any]) -> State:
        trainable, optimizer = self.native.optimizer.stateless_apply(
            state.optimizer, gradients, state.trainable
        )
        return state._replace(trainable=[*trainable], optimizer=[*optimizer])

    def tracing_a_part(self, share: float) -> contextlib.AbstractContextManager[None]:
        return internals.activity_losses_of_a_part(self.native, share)

    def smoothing_labels(self, amount: float) -> contextlib.AbstractContextManager[None]:
        return smoothed_losses(self.native, amount)

    def forward(self, weights: Weights, batch: Batch) -> Pass:
        mode = internals.mode(self.native, training=False)
        forward = _pure_forward(self.native.stateless_call, weights[0], mode)
        return forward(weights[1], (unflatten(batch, "x"),))

    def adds_batch_losses(self, passed: Pass) -> bool:
        penalties = sum(weight.regularizer is not None for weight in self.native.trainable_weights)
        return len(passed.losses) != penalties

    @_with_wide_metrics
    def score(self, state: State, batch: Batch, passed: Pass) -> tuple[State, Logs]:
        native, outputs = self.native, _with_masks(passed)
        x, y, sample_weight = (unflatten(batch, role) for role in ROLES)
        loss, (_, others, metrics) = native.stateless_compute_loss(
            *state.weights, state.metrics, x, y, outputs, sample_weight, training=False
        )
        with keras.StatelessScope(list(zip(self.variables.metrics, metrics, strict=True))) as scope:
            rows = len(jax.tree.leaves(x)[0])
            internals.loss_tracker(native).update_state(loss, sample_weight=rows)
            logs = native.compute_metrics(x, y, outputs, sample_weight)
        metrics = [scope.get_current_value(variable) for variable in self.variables.metrics]
        return state._replace(non_trainable=[*others], metrics=metrics), hooks.flat_logs(logs)

    @_with_wide_metrics
    def test(self, state: State, batch: Batch) -> tuple[State, Logs]:
        groups = tuple(map(list, (*state.weights, state.metrics)))
        result = self.native.test_step(groups, to_keras(batch))
        try:
            logs, (trainable, others, metrics) = result
            changed = State([*trainable], [*others], state.optimizer, [*metrics], state.averaged)
            return jax.tree.map(lambda _, new: new, state, changed), hooks.flat_logs(logs)
        except (TypeError, ValueError) as error:
            raise TpufitError(
                "bad-model",
                f"{type(self.native).__name__}.test_step did not return (logs, state): {error}",
                "On JAX, test_step(self, state, data) returns a dict and the three variable lists.",
            ) from error

    def read(
        self, variables: Any, shardings: Any, placed: Any = None, *, donating: bool = True
    ) -> Any:
        def read(variable: Any, sharding: Any, known: Any = None) -> jax.Array:
            return deferred.read(variable, sharding, known, may_alias=not donating)

        return jax.tree.map(read, variables, shardings, *([placed] if placed else []))

    def write(self, state: State) -> None:
        for variables, arrays in zip(_groups(self.variables), _groups(state), strict=True):
            if arrays:
                _assign(variables, arrays)

    def start_from(self, values: Iterable[tuple[Any, np.ndarray]]) -> None:
        for variable, array in values:
            deferred.hold(variable, array.astype(jnp.dtype(variable.dtype), copy=False))
        self._derive_from_weights()

    def offer(self, state: State) -> None:
        internals.offer_state(self.native, lambda: self.write(state))

    def withdraw(self) -> bool:
        return internals.withdraw_state(self.native)

    @contextlib.contextmanager
    def whole_weights_on_host(self) -> Iterator[None]:
        native = self.native
        vars(native)["get_weights"] = lambda: to_host([weight.value for weight in native.weights])
        try:
            with jax.default_device(exact_device()):
                yield
        finally:
            del vars(native)["get_weights"]

    def fresh_metrics(self) -> list[np.ndarray]:
        self.native.reset_metrics()
        return [np.array(variable.value) for variable in self.variables.metrics]

    def results(self, state: State, last: Logs) -> Logs:
        """As in Keras, the metrics have the last word if they have the names of a step's logs."""
        if not self._overrides("train_step", "test_step", "compute_metrics", "get_metrics_result"):
            return last
        self.write(state)
        whole = hooks.flat_logs(self.native.get_metrics_result())
        return (
            {name: jnp.asarray(whole[name]) for name in last}
            if whole.keys() == last.keys()
            else last
        )

    def finalize(self) -> None:
        self.native.optimizer.finalize_variable_values(self.native.trainable_weights)

    def given_learning_rate(self) -> float | None:
        rates = self.given_learning_rates()
        return rates[0] if len(rates) == 1 else None

    def given_learning_rates(self) -> list[float | None]:
        def given(optimizer: Any) -> float | None:
            rate = internals.rate_or_schedule(optimizer)
            is_given = isinstance(rate, keras.Variable) and int(optimizer.iterations) == 0
            return float(rate.numpy()) if is_given else None

        return [*map(given, self._optimizers)]

    def set_learning_rate(self, rate: float, part: int) -> None:
        self._optimizers[part].learning_rate = rate

    def was_reconfigured(self) -> bool:
        native = self.native
        now = (native.optimizer, internals.loss_tracker(native), *native.trainable_variables)
        before = (self._optimizer, self._tracker, *self.variables.trainable)
        return [*map(id, now)] != [*map(id, before)]

    def own_functions(self) -> tuple[Any, Any]:
        # Making them traces nothing, and a callback's own `evaluate` then replaces neither.
        for name in ("make_train_function", "make_test_function"):
            if not self._overrides(name):
                getattr(self.native, name)()
        return self.native.train_function, self.native.test_function

    def settings(self) -> dict[str, Any]:
        return hooks.settings_of(self.native)

    def copied_weights(self) -> list[bytes]:
        copies = [(each.mean, each.variance) for each in self._copying_layers() if each.weights]
        # A layer that was built inside a trace has no values yet.
        known = [copy for copy in jax.tree.leaves(copies) if not isinstance(copy, jax.core.Tracer)]
        return [copy.tobytes() for copy in to_host(known)]

    def attach_history(self, history: dict[str, list[Any]]) -> None:
        self.native.history = keras.callbacks.History()
        self.native.history.history = history

    @property
    def parameter_count(self) -> int:
        return int(self.native.count_params())

    def parts(self) -> list[Part]:
        return layer_weights.parts_of(self.native)

    def head(self, columns: Mapping[str, Column], rows: int) -> list[Any]:
        return layer_weights.head_of(self.native, columns, rows)

    def identity(self) -> dict[str, Any]:
        return description.identity(self.native)

    def code_checksums(self) -> dict[str, str]:
        return description.code_checksums(self.native)

    def architecture(self, inputs: Mapping[str, Column]) -> Architecture:
        return saving.architecture(self.native, description.losses_by_output(self.native))

    def under_names(self, known: Iterable[str], logs: dict[str, Any]) -> dict[str, Any]:
        return description.under_names(known, logs)

    def _overrides(self, *methods: str) -> bool:
        return overrides(self.native, keras.Model, *methods)

    def _adapted(self, batch: Batch) -> Batch:
        """The batch as `native` takes it."""
        return batch

    @contextlib.contextmanager
    def _with_partners(self, batch: Batch) -> Iterator[None]:
        """Take the loss of a mixed batch with the labels of both parts, whatever that loss is."""
        if PARTNER_SHARE not in batch:
            yield
            return
        theirs = {n.removeprefix(f"{PARTNER}/"): a for n, a in with_roles(batch, PARTNER).items()}
        adapted, share = self._adapted(batch | theirs), batch[PARTNER_SHARE][0]
        their_x, their_y, their_weight = (unflatten(adapted, role) for role in ROLES)

        def mixed(loss: Any, x: Any, y: Any, outputs: Any, **options: Any) -> Any:
            own = loss(x, y, outputs, **options)
            other = loss(their_x, their_y, outputs, **options | {"sample_weight": their_weight})
            return (1 - share) * own + share * other

        with internals.wrapping_loss(self.native, mixed):
            yield

    @contextlib.contextmanager
    def _computed_by(self, strategy: Strategy | None) -> Iterator[None]:
        """Send `stateless_call` through `strategy`, whichever `train_step` calls it."""
        attributes, inner = vars(self.native), self.native.stateless_call
        if strategy is None:
            yield
            return

        def stateless_call(
            trainable_variables: Any,
            non_trainable_variables: Any,
            *inputs: Any,
            return_losses: bool = False,
            **keywords: Any,
        ) -> Any:
            forward = _pure_forward(inner, trainable_variables, keywords)
            passed = strategy(forward, [*non_trainable_variables], inputs)
            return (_with_masks(passed), passed.non_trainable, passed.losses)[: 2 + return_losses]

        replaced, attributes["stateless_call"] = attributes.get("stateless_call"), stateless_call
        try:
            yield
        finally:
            del attributes["stateless_call"]
            if replaced is not None:
                attributes["stateless_call"] = replaced


def batch_shapes(columns: Mapping[str, Column], rows: int) -> Batch:
    return {name: jax.ShapeDtypeStruct((rows, *c.shape), c.dtype) for name, c in columns.items()}


def precision_of(native: keras.Model) -> str:
    policies = {layer.dtype_policy.name for layer in all_layers(native)} - {"float32"}
    return str(min(policies, default="float32"))


def check_trainable(native: keras.Model, *, evaluates: bool) -> None:
    if type(native).__module__.startswith("tpufit.models.torch"):
        raise TpufitError(
            "bad-model",
            "The model is the `run.model` of a PyTorch run, which cannot start another.",
            "In a builder, call net.load_state_dict(run.state_dict()), and then from_torch.",
        )
    if not native.compiled or native.optimizer is None:
        raise TpufitError(
            "bad-model",
            f"The model {native.name!r} has not been compiled with an optimizer.",
            "Call model.compile(optimizer=..., loss=...) first.",
        )
    hooks.warn_of_skipped_code(native)
    for name in ("train_step", "test_step")[: 1 + evaluates]:
        signature = inspect.signature(getattr(native, name))
        try:
            signature.bind("state", "data")
        except TypeError:
            raise TpufitError(
                "bad-model",
                f"{type(native).__name__}.{name} takes {signature}, as on TensorFlow or torch.",
                f"On JAX it is {name}(self, state, data) and returns (logs, state). If only the "
                "loss is custom, remove it and override compute_loss.",
            ) from None


def _microbatch_obstacle(native: keras.Model) -> TpufitError | None:
    for method in ("train_step", "compute_loss_and_updates"):
        if overrides(native, keras.Model, method):
            return TpufitError(
                "cannot-microbatch",
                f"{type(native).__name__} has its own {method}, which tpufit cannot split into "
                "microbatches.",
                "Move the custom part into compute_loss, which can be split. Or leave microbatches "
                "unset, lower batch_size and set gradient_accumulation_steps on the optimizer.",
            )
    return None


def _is_plain_mean(loss: Any) -> bool:
    function = getattr(loss, "fn", None)
    return (
        all(getattr(x, "__module__", "").startswith("keras.src.") for x in (loss, function))
        and any(word in getattr(function, "__name__", "") for word in _ROW_BY_ROW)
        and loss.reduction in ("sum_over_batch_size", "mean")
        and loss.get_config().get("ignore_class") is None
    )


def _pure_forward(stateless_call: Any, trainable: list[Any], keywords: dict[str, Any]) -> Forward:
    """Keras hides masks in attributes of the outputs, which no JAX transformation keeps."""
    call = functools.partial(stateless_call, trainable, return_losses=True, **keywords)

    def forward(non_trainable: list[Any], inputs: Any) -> Pass:
        outputs, changed, losses = call(non_trainable, *inputs)
        masks = [*map(internals.get_keras_mask, jax.tree.leaves(outputs))]
        return Pass(outputs, masks, [*changed], [*losses])

    return forward


def _with_masks(passed: Pass) -> Any:
    for output, mask in zip(jax.tree.leaves(passed.outputs), passed.masks, strict=True):
        internals.set_keras_mask(output, mask)
    return passed.outputs


def _groups(state: State) -> tuple[list[Any], ...]:
    """The four that Keras knows."""
    return *state.weights, state.optimizer, state.metrics


def _assign(variables: Any, values: Any) -> None:
    jax.tree.map(deferred.assign, variables, values)
