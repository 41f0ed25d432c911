"""The transformer block that BERT and ViT share."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

_MASKED_SCORE = -1e9


def initializer() -> keras.Initializer:
    # A new one each time: an unseeded Keras initializer repeats its numbers when it is reused.
    return keras.initializers.RandomNormal(stddev=0.02)


@keras.saving.register_keras_serializable("tpufit")
class SelfAttention(layers.Layer):
    """Bidirectional attention over queries, keys and values that lie side by side.

    Written out, because the stock layer picks its kernel by the host that traces it.
    """

    def __init__(self, heads: int, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads, self.dropout = heads, dropout
        self.seed_generator = keras.random.SeedGenerator() if dropout else None

    def call(self, projected: Any, is_token: Any = None, training: bool = False) -> Any:
        length, width = projected.shape[1], projected.shape[2] // 3
        queries, keys, values = (
            ops.reshape(part, (-1, length, self.heads, width // self.heads))
            for part in ops.split(projected, 3, axis=-1)
        )
        scores = ops.einsum("bqhd,bkhd->bhqk", queries * (width // self.heads) ** -0.5, keys)
        scores = ops.cast(scores, "float32")
        if is_token is not None:
            scores = ops.where(is_token[:, None, None, :], scores, _MASKED_SCORE)
        shares = ops.cast(ops.softmax(scores), values.dtype)
        if training and self.dropout:
            shares = keras.random.dropout(shares, self.dropout, seed=self.seed_generator)
        return ops.reshape(ops.einsum("bhqk,bkhd->bqhd", shares, values), (-1, length, width))

    def compute_output_shape(self, projected_shape: Any, is_token_shape: Any = None) -> Any:
        return (*projected_shape[:-1], projected_shape[-1] // 3)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "heads": self.heads, "dropout": self.dropout}


@dataclass(frozen=True, kw_only=True)
class Block:
    """Attention, then a two-layer network. BERT normalises after each of them, ViT before."""

    heads: int
    inner_width: int
    activation: str
    epsilon: float
    dropout: float
    attention_dropout: float
    normalise_first: bool

    def __call__(self, x: Any, number: int, is_token: Any = None) -> Any:
        width = x.shape[-1]

        def dense(units: int, part: str, activation: str | None = None) -> layers.Dense:
            name = f"block{number}_{part}"
            return layers.Dense(units, activation, kernel_initializer=initializer(), name=name)

        def attend(x: Any) -> Any:
            attention = SelfAttention(
                self.heads, self.attention_dropout, name=f"block{number}_attention"
            )
            return dense(width, "merge")(attention(dense(3 * width, "project")(x), is_token))

        def transform(x: Any) -> Any:
            return dense(width, "narrow")(dense(self.inner_width, "widen", self.activation)(x))

        for branch, part in ((attend, "first_norm"), (transform, "second_norm")):
            norm = layers.LayerNormalization(epsilon=self.epsilon, name=f"block{number}_{part}")
            change = layers.Dropout(self.dropout)(branch(norm(x) if self.normalise_first else x))
            x = layers.Add()([x, change])
            x = x if self.normalise_first else norm(x)
        return x


def block_weights(tensors: Any, layer_name: str, names: dict[str, tuple[str, ...]]) -> list[Any]:
    """The weights of a block's layer; `names` has each part's tensors, with {} for the number."""
    number, _, part = layer_name.removeprefix("block").partition("_")
    stored = [name.format(number) for name in names[part]]
    return list(tensors.norm(*stored) if part.endswith("norm") else tensors.dense(*stored))
