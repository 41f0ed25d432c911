"""Large jobs for `tpufit check`. Their data is zeros, since only its shape matters."""

import keras
import numpy as np
from keras import layers, ops

import tpufit

_LOGIT_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _job(build, batch_size, x, y, **options):
    def rows(example):
        return np.broadcast_to(example, (4 * batch_size, *example.shape))

    return tpufit.Job(model=build, data=(rows(x), rows(y)), batch_size=batch_size, **options)


def _compiled(model, loss=_LOGIT_LOSS):
    model.compile("adam", loss)
    return model


def dense(sharding="auto"):
    def build():
        stack = [layers.Dense(8192, activation="relu") for _ in range(24)]
        return _compiled(keras.Sequential([keras.Input((8192,)), *stack]), "mse")

    row = np.zeros(8192, "float32")
    return _job(build, 64, row, row, sharding=sharding)


def dense_unsharded():
    return dense("data")


def voxels():
    def build():
        model = keras.Sequential([keras.Input((128, 128, 128, 1))])
        for filters in (16, 32, 64, 128):
            model.add(layers.Conv3D(filters, 3, padding="same", activation="relu"))
            model.add(layers.BatchNormalization())
            model.add(layers.MaxPooling3D())
        model.add(layers.GlobalAveragePooling3D())
        model.add(layers.Dense(2))
        return _compiled(model)

    return _job(build, 128, np.zeros((128, 128, 128, 1), "float32"), np.int32(0))


def efficientnet():
    def build():
        model = keras.applications.EfficientNetB3(weights=None, classifier_activation=None)
        return _compiled(model)

    return _job(build, 128, np.zeros((300, 300, 3), "uint8"), np.int32(0))


def bert():
    """BERT-base with a head for the start and end of an answer."""

    def build():
        tokens = keras.Input((384,), dtype="int32")
        mask = ops.expand_dims(ops.not_equal(tokens, 0), 1)
        positions = ops.cumsum(ops.ones_like(tokens), axis=1) - 1
        x = layers.Embedding(30522, 768)(tokens) + layers.Embedding(512, 768)(positions)
        x = layers.Dropout(0.1)(layers.LayerNormalization()(x))
        for _ in range(12):
            attended = layers.MultiHeadAttention(12, 64, dropout=0.1)(x, x, attention_mask=mask)
            x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
            widened = layers.Dense(3072, activation="gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(768)(widened)))
        return _compiled(keras.Model(tokens, layers.Permute((2, 1))(layers.Dense(2)(x))))

    return _job(build, 128, np.ones(384, "int32"), np.zeros(2, "int32"))


def transformer():
    """A decoder with the dimensions of Llama 2 7B, on 1,024 tokens."""

    def build():
        tokens = keras.Input((1024,), dtype="int32")
        x = layers.Embedding(32000, 4096)(tokens)
        for _ in range(32):
            normed = layers.RMSNormalization()(x)
            attention = layers.MultiHeadAttention(32, 128, use_bias=False)
            x += attention(normed, normed, use_causal_mask=True)
            normed = layers.RMSNormalization()(x)
            gate = layers.Dense(11008, activation="silu", use_bias=False)(normed)
            widened = gate * layers.Dense(11008, use_bias=False)(normed)
            x += layers.Dense(4096, use_bias=False)(widened)
        logits = layers.Dense(32000, use_bias=False)(layers.RMSNormalization()(x))
        return _compiled(keras.Model(tokens, logits))

    return _job(build, 8, np.ones(1024, "int32"), np.ones(1024, "int32"))
