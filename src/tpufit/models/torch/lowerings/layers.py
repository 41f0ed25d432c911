"""Products, embeddings, norms and recurrent layers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpufit.models.interface import BATCH_STATISTICS
from tpufit.models.torch.lowerings.arithmetic import Key, dropout
from tpufit.models.torch.lowerings.rules import Array, rule

product = functools.partial(rule, precision="low")

product("matmul", "mm", "bmm", "mv", "dot")(lambda x, y: x @ y)
rule("exact_product")(lambda x, y: jnp.matmul(x, y, precision="highest"))
product("einsum")(lambda equation, arrays, path=None: jnp.einsum(equation, *arrays))


@product("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    result = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return result if bias is None else result + bias


@product("addmm", "baddbmm", "addmv")
def add_product(start: Array, x: Array, y: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    return alpha * (x @ y) + (beta * start if beta else 0)


@product("bilinear")
def bilinear(x: Array, y: Array, weight: Array, bias: Array | None) -> Array:
    return jnp.einsum("...i,oij,...j->...o", x, weight, y) + (0 if bias is None else bias)


@rule("embedding")
def embedding(table: Array, ids: Array, padding: int, by_frequency: bool, *_: Any) -> Array:
    if by_frequency:
        raise NotImplementedError("scale_grad_by_freq")
    rows = jnp.take(table, ids, axis=0)
    if padding < 0:
        return rows
    return jnp.where((ids == padding)[..., None], lax.stop_gradient(rows), rows)


@rule("embedding_bag", "embedding_bag.padding_idx")
def embedding_bag(
    table: Array,
    ids: Array,
    starts: Array,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Array | None,
    has_end: bool,
    padding: int | None = None,
) -> list[Array]:
    """`mode` counts sum, mean and max. Only the first of PyTorch's results is public."""
    rows, count = embedding(table, ids, -1, by_frequency), starts.shape[0] - has_end
    bags = (starts <= jnp.arange(ids.shape[0])[:, None]).sum(1) - 1
    if padding is not None:
        bags = jnp.where(ids == padding % len(table), count, bags)
    sizes = jax.ops.segment_sum(jnp.ones_like(bags), bags, count)[:, None]
    if mode == 2:
        return [jnp.where(sizes, jax.ops.segment_max(rows, bags, count), 0)]
    sums = jax.ops.segment_sum(rows if weights is None else rows * weights[:, None], bags, count)
    return [sums / sizes.clip(1) if mode else sums]


@rule("prelu", layout="channels_last")
def prelu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, x * slope.astype(x.dtype).squeeze())


@rule("glu")
def glu(x: Array, dim: int) -> Array:
    return jax.nn.glu(x, dim)


def _standardised(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    """In float32."""
    x = x.astype("float32")
    mean = x.mean(axes, keepdims=True)
    variance = jnp.square(x - mean).mean(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + epsilon)


def _affine(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule("layer_norm", precision="full")
def layer_norm(
    x: Array, shape: list[int], weight: Any, bias: Any, epsilon: float, *_: Any
) -> Array:
    return _affine(_standardised(x, tuple(range(-len(shape), 0)), epsilon), weight, bias)


@rule("rms_norm", precision="full")
def rms_norm(x: Array, shape: list[int], weight: Any, epsilon: float | None) -> Array:
    epsilon = float(jnp.finfo("float32").eps) if epsilon is None else epsilon
    x = x.astype("float32")
    squares = jnp.square(x).mean(tuple(range(-len(shape), 0)), keepdims=True)
    return _affine(x * lax.rsqrt(squares + epsilon), weight)


@rule("group_norm", precision="full", layout="channels_last")
def group_norm(x: Array, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any) -> Array:
    grouped = x.reshape(x.shape[0], -1, groups, x.shape[-1] // groups)
    return _affine(_standardised(grouped, (1, 3), epsilon).reshape(x.shape), weight, bias)


def _channel_norm(first_axis: int) -> Callable[..., list[Any]]:
    """The result, and then the running mean and variance, which PyTorch changes in place."""

    def norm(
        x: Array,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_variance: Any,
        training: bool,
        momentum: float,
        epsilon: float,
        *_: Any,
    ) -> list[Any]:
        running = [running_mean, running_variance]
        if not training:
            scale = _affine(lax.rsqrt(running_variance + epsilon), weight)
            return [_affine(x - running_mean, scale, bias).astype(x.dtype), *running]
        axes = tuple(range(first_axis, x.ndim - 1))
        wide = x.astype("float32")
        mean = wide.mean(axes, keepdims=True)
        # The mean's gradient joins the bias's, so that the way back takes two sums and not four.
        centred, drift = wide - lax.stop_gradient(mean), mean - lax.stop_gradient(mean)
        variance = jnp.square(centred).mean(axes, keepdims=True)
        scale = _affine(lax.rsqrt(variance + epsilon), weight)
        if running_mean is not None:
            count = math.prod(x.shape[axis] for axis in axes)
            seen = lax.stop_gradient((mean, variance * count / (count - 1)))
            running = [
                (1 - momentum) * old + momentum * new.reshape(-1, x.shape[-1]).mean(0)
                for old, new in zip(running, seen, strict=True)
            ]
        return [_affine(centred, scale, _affine(-drift, scale, bias)).astype(x.dtype), *running]

    return norm


rule("batch_norm", layout="channels_last")(jax.named_scope(BATCH_STATISTICS)(_channel_norm(0)))
rule("instance_norm", layout="channels_last")(_channel_norm(1))


def _lstm_cell(inputs: Array, hidden: Array, state: list[Array]) -> list[Array]:
    enter, forget, new, leave = jnp.split(inputs + hidden, 4, -1)
    cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return [jax.nn.sigmoid(leave) * jnp.tanh(cell), cell]


def _gru_cell(inputs: Array, hidden: Array, state: list[Array]) -> list[Array]:
    given, kept = jnp.split(inputs, 3, -1), jnp.split(hidden, 3, -1)
    reset, update = jax.nn.sigmoid(given[0] + kept[0]), jax.nn.sigmoid(given[1] + kept[1])
    return [(1 - update) * jnp.tanh(given[2] + reset * kept[2]) + update * state[0]]


_CELLS: dict[str, Callable[..., list[Array]]] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda inputs, hidden, state: [jnp.tanh(inputs + hidden)],
    "rnn_relu": lambda inputs, hidden, state: [jax.nn.relu(inputs + hidden)],
}


def _recurrent(cell: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """One scan a layer and direction. Only its products are in low precision, not its state."""

    def run(
        x: Array,
        start: Any,
        parameters: list[Array],
        has_biases: bool,
        layers: int,
        rate: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
        *,
        key: Key,
        low: Callable[[Array], Array],
    ) -> list[Array]:
        def dense(x: Array, weight: Array, bias: Array | None = None) -> Array:
            return _affine(linear(low(x), low(weight)).astype("float32"), None, bias)

        def scan(x: Array, number: int, reverse: bool) -> Any:
            own = parameters[number * each : (number + 1) * each]
            biases = own[2:4] if has_biases else (None, None)

            def step(state: list[Array], inputs: Array) -> Any:
                state = cell(inputs, dense(state[0], own[1], biases[1]), state)
                if each % 2:  # An LSTM with a projection.
                    state[0] = dense(state[0], own[-1])
                return state, state[0]

            first = [array[number].astype("float32") for array in start]
            return lax.scan(step, first, dense(x, own[0], biases[0]), reverse=reverse)

        start, directions = start if isinstance(start, list) else [start], 1 + bidirectional
        each, ends = len(parameters) // (layers * directions), []
        x = x.swapaxes(0, 1) if batch_first else x
        for layer in range(layers):
            if layer and training and rate:
                x = dropout(x, rate, True, key=functools.partial(jax.random.fold_in, key(), layer))
            results = [scan(x, layer * directions + way, bool(way)) for way in range(directions)]
            ends += [end for end, _ in results]
            x = jnp.concatenate([outputs for _, outputs in results], -1)
        return [x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*ends, strict=True))]

    return run


def _one_step(cell: Callable[..., list[Array]]) -> Callable[..., Any]:
    def run(x: Array, state: Any, weight: Array, own: Array, bias: Any, own_bias: Any) -> Any:
        parts = state if isinstance(state, list) else [state]
        new = cell(linear(x, weight, bias), linear(parts[0], own, own_bias), parts)
        return new if isinstance(state, list) else new[0]

    return run


for _name, _cell in _CELLS.items():
    rule(f"{_name}.input", is_random=True)(_recurrent(_cell))
    product(f"{_name}_cell")(_one_step(_cell))
