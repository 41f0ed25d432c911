"""On 8 devices, at sizes that do not divide, results equal stock Keras on one device."""

import jax
import keras
import numpy as np
import pytest
from keras import layers
from support.models import assert_close_weights, classifier, table

import tpufit


def built(builder):
    keras.utils.set_random_seed(0)
    return builder()


def assert_like_keras(tmp_path, builder, data, class_weight=None):
    """Train on whole batches, so that the order does not matter, then evaluate in uneven ones."""
    rows = len(keras.tree.flatten(data)[0])
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    reference = built(builder)
    expected = reference.fit(
        x,
        y,
        batch_size=rows,
        epochs=2,
        verbose=0,
        sample_weight=sample_weight,
        class_weight=class_weight,
    ).history
    job = tpufit.Job(model=builder, data=data, batch_size=rows, epochs=2, class_weight=class_weight)
    run = tpufit.fit(job, tmp_path)
    assert run.history == {name: pytest.approx(v, rel=1e-4) for name, v in expected.items()}
    assert_close_weights(run.model, reference)
    longer = keras.tree.map_structure(lambda array: np.concatenate([array, array[:5]]), data)
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(longer)
    results = reference.evaluate(x, y, rows, 0, sample_weight, return_dict=True)
    assert run.evaluate(longer) == pytest.approx({k: float(v) for k, v in results.items()}, 1e-4)
    keras.tree.map_structure(
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5),
        run.predict(x),
        reference.predict(x, verbose=0),
    )
    return run


def test_thirteen_rows_with_batch_statistics_and_weights(tmp_path):
    def build():
        return classifier(
            layers.BatchNormalization(),
            layers.Dense(4, kernel_regularizer="l2"),
            weighted_metrics=["sparse_categorical_crossentropy"],
        )

    run = assert_like_keras(tmp_path, build, (*table(13), np.linspace(0, 2, 13)))
    assert all(len(weight.value.devices()) == 8 for weight in run.model.weights)


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weights(tmp_path, one_hot):
    x, y = table(13)
    loss = "categorical_crossentropy" if one_hot else "sparse_categorical_crossentropy"
    data = (x, np.eye(3)[y] if one_hot else y)
    assert_like_keras(tmp_path, lambda: classifier(loss=loss), data, {0: 3.0, 1: 0.5})


def test_several_inputs_and_outputs(tmp_path):
    def build():
        inputs = {"left": keras.Input((6,), name="left"), "right": keras.Input((2,), name="right")}
        hidden = layers.Dense(5)(layers.concatenate(list(inputs.values())))
        outputs = [
            layers.Dense(1, activation="sigmoid", name="flag")(hidden),
            layers.Dense(2, name="size")(hidden),
        ]
        model = keras.Model(inputs, outputs)
        losses = ["binary_crossentropy", keras.losses.MeanSquaredError(reduction="sum")]
        model.compile("sgd", losses, [1, 0.1], metrics=[[keras.metrics.AUC(name="auc")], ["mae"]])
        return model

    x, y = table(11)
    data = ({"left": x, "right": x[:, :2] * 2}, [(y == 0).astype("float32"), x[:, 3:5]])
    assert_like_keras(tmp_path, build, data)


def test_masked_sequences(tmp_path):
    def build():
        model = keras.Sequential(
            [
                keras.Input((5,), dtype="int32"),
                layers.Embedding(4, 3, mask_zero=True),
                layers.Dense(4),
            ]
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("sgd", loss, metrics=["accuracy"])
        return model

    tokens = np.random.default_rng(0).integers(4, size=(9, 5))
    assert_like_keras(tmp_path, build, (tokens, tokens[:, ::-1]))


def test_a_loss_that_a_layer_adds(tmp_path):
    def build():
        return classifier(layers.Dense(4, activity_regularizer="l2"))

    assert_like_keras(tmp_path, build, table(13))


class SignDescent(keras.Model):
    """Steps by the sign of the gradient, and scores itself in its own way."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(6)

    def call(self, x):
        return self.dense(x)

    def error(self, trainable, others, x):
        return ((self.stateless_call(trainable, others, x)[0] - x) ** 2).mean()

    def train_step(self, state, data):
        trainable, others, slots, metrics = state
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        loss, gradients = jax.value_and_grad(self.error)(trainable, others, x)
        signs = [keras.ops.sign(gradient) for gradient in gradients]
        trainable, slots = self.optimizer.stateless_apply(slots, signs, trainable)
        return {"own_loss": loss}, (trainable, others, slots, metrics)

    def test_step(self, state, data):
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        return {"own_loss": self.error(*state[:2], x), "rows": len(x)}, state


def test_custom_steps_of_an_unbuilt_subclass_without_labels(tmp_path):
    def build():
        model = SignDescent()
        model.compile("sgd")
        return model

    assert_like_keras(tmp_path, build, table(13)[0])


def test_moving_averages_become_the_final_weights(tmp_path):
    def build():
        return classifier(optimizer=keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.5))

    assert_like_keras(tmp_path, build, table(13))


@pytest.mark.parametrize(
    "mix",
    [
        lambda hidden: layers.BatchNormalization()(hidden, training=True),
        lambda hidden: keras.ops.reshape(hidden, (13, 3)),
    ],
    ids=["batch statistics at inference", "a fixed batch size"],
)
def test_padding_does_not_reach_a_model_whose_rows_meet(tmp_path, mix):
    inputs = keras.Input((6,))
    model = keras.Model(inputs, mix(layers.Dense(3)(inputs)))
    model.compile("sgd", "mse")
    x = table(13)[0]
    job = tpufit.Job(model=model, data=(x, x[:, :3]), validation=(x, x[:, :3]), batch_size=13)
    run = tpufit.fit(job, tmp_path)
    predicted, expected = run.predict(x), np.asarray(model(x))
    np.testing.assert_allclose(predicted, expected, atol=1e-5)
    assert run.history["val_loss"] == pytest.approx([((expected - x[:, :3]) ** 2).mean()], 1e-4)


class Unrowed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3)

    def call(self, x):
        rows = self.dense(x)
        return {"rows": rows, "flat": keras.ops.ravel(rows), "mean": keras.ops.mean(rows)}

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return keras.ops.mean((y_pred["rows"] - y) ** 2)


@pytest.mark.parametrize("batch_size", [8, 12])
def test_outputs_without_a_row_for_each_example_come_back_whole(tmp_path, batch_size):
    model, x = Unrowed(), table(21)[0]
    model.compile("sgd")
    run = tpufit.fit(tpufit.Job(model=model, data=(x, x[:, :3]), batch_size=batch_size), tmp_path)
    predicted, rows = run.predict(x), np.asarray(model.dense(x))
    means = [rows[start : start + batch_size].mean() for start in range(0, 21, batch_size)]
    for name, expected in {"rows": rows, "flat": rows.ravel(), "mean": means}.items():
        np.testing.assert_allclose(predicted[name], expected, atol=1e-5)


def test_class_weights_apply_to_each_token_of_sparse_labels(tmp_path):
    model = keras.Sequential([keras.Input((4, 6)), layers.Dense(3, activation="softmax")])
    model.compile("sgd", "crossentropy")
    x, y = (array.reshape(4, 4, *array.shape[1:]) for array in table(16))
    weights = np.array([5.0, 1.0, 0.0])
    losses = np.asarray(keras.losses.sparse_categorical_crossentropy(y, model(x)))
    job = tpufit.Job(model=model, data=(x, y), class_weight=dict(enumerate(weights)))
    assert tpufit.fit(job, tmp_path).history["loss"] == pytest.approx(
        [(losses * weights[y]).mean()]
    )
