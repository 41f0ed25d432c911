import json

import keras
import pytest
from keras import layers
from support.models import table

import tpufit


def gate(is_edited):
    class Gate(keras.Layer):
        if is_edited:

            def call(self, x):
                return x * keras.ops.tanh(x)
        else:

            def call(self, x):
                return x * keras.ops.sigmoid(x)

    return Gate()


def job(edit=None, epochs=1):
    def build():
        inputs = keras.Input((6,))
        first = layers.Dense(6)(inputs)
        second = layers.Dense(6)(first)
        x = (second + (inputs if edit == "skip" else first)) * (3 if edit == "constant" else 2)
        x = layers.Lambda((lambda v: v + 2) if edit == "lambda" else (lambda v: v + 1))(x)
        x = gate(edit == "call")(x)
        model = keras.Model(inputs, {"a": layers.Dense(1)(x), "b": layers.Dense(1)(x)})
        own = (lambda y, p: (y - p) ** 4) if edit == "loss" else (lambda y, p: (y - p) ** 2)
        model.compile("adam", {"a": keras.losses.Huber(1.0 + (edit == "delta")), "b": own})
        return model

    x = table(8)[0]
    return tpufit.Job(model=build, data=(x, {"a": x[:, :1], "b": x[:, 1:2]}), epochs=epochs)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return tpufit.fit(job(), tmp_path_factory.mktemp("edits")).path


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ("skip", "the wiring of the layers"),
        ("constant", "the wiring of the layers"),
        ("lambda", "the code of a Lambda layer"),
        ("call", "the code of Gate.call"),
        ("loss", "the code of the loss"),
        ("delta", "the settings of the loss"),
    ],
)
def test_an_edit_is_named_and_the_run_goes_on(trained, capsys, edit, named):
    assert tpufit.fit(job(edit), trained).finished
    assert f"Warning: {named} changed since" in capsys.readouterr().err


def test_the_same_model_built_again_is_no_edit(trained, capsys):
    tpufit.fit(job(), trained)
    assert "Warning" not in capsys.readouterr().err


def test_a_copy_warns_until_it_has_trained_with_the_edit(trained, tmp_path, capsys):
    for warns in (True, False):
        tpufit.fit(job("call", epochs=2), tmp_path, resume_from=trained)
        assert ("Gate.call" in capsys.readouterr().err) == warns

    file = tmp_path / "model.json"
    entries = json.loads(file.read_bytes())
    entries["computation"]["versions"]["python"] = "3.10"
    file.write_text(json.dumps(entries))
    tpufit.fit(job(epochs=2), tmp_path)
    assert "Warning" not in capsys.readouterr().err
