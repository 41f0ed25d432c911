"""A table's columns in the recipes."""

import dataclasses

import keras
import numpy as np
import pytest
from support.raw_files import write_images

import tpufit
from tpufit.recipes import TableColumns, baseline_job, objective_of, training_rows
from tpufit.recipes.networks.column_statistics import prepare

NAMES = [f"n{number:02}" for number in range(40)]
AGES = [20 + 7 * number % 40 for number in range(40)]


def packed(folder, ages=AGES, sites=("head", "torso") * 20):
    rows = zip(NAMES, ages, sites, (int(age >= 40) for age in AGES), strict=True)
    write_images(folder / "raw", *(f"{name}.png" for name in NAMES))
    lines = ["id,age,site,label", *(",".join(map(str, row)) for row in rows)]
    (folder / "raw/train.csv").write_text("\n".join(lines))
    return tpufit.pack(folder / "raw", folder / "packed", columns="age,site")


def test_validation_rows_change_nothing_that_the_model_knows(tmp_path):
    dataset = packed(tmp_path / "plain")
    held_out = set(dataset.folds(5)[1][1].indices)
    ages = [("", 9000)[n % 2] if n in held_out else age for n, age in enumerate(AGES)]
    sites = ["zone" if n in held_out else ("head", "torso")[n % 2] for n in range(40)]
    changed = packed(tmp_path / "changed", ages, sites)
    known = prepare(training_rows(dataset, fold=1), 1e-3)
    assert prepare(training_rows(changed, fold=1), 1e-3) == known
    assert prepare(training_rows(changed, fold=0), 1e-3).marks != known.marks
    assert known.centres == [np.median([a for n, a in enumerate(AGES) if n not in held_out])]


def test_keras_and_pytorch_join_alike(tmp_path):
    torch = pytest.importorskip("torch")
    dataset = packed(tmp_path, [*AGES[:-2], "", 1e30])
    columns, table = TableColumns(dataset, 1e-4), dataset.read(range(36, 40))["x/columns"]
    inputs = (keras.Input((256,)), keras.Input(table.shape[1:]))
    model = keras.Model(inputs, columns.join(inputs[0], inputs))
    (backbone := torch.nn.Identity()).width = 256
    module = columns.join(backbone)
    for name in ("hidden", "gate", "view"):
        weights = [each.detach().numpy().T for each in getattr(module, name).parameters()]
        model.get_layer(f"columns_{name}").set_weights(weights)
    x = np.random.default_rng(0).normal(size=(4, 256)).astype("float32")
    theirs = module(torch.tensor(x), torch.tensor(table)).detach().numpy()
    assert np.isfinite(theirs).all() and np.abs(theirs).max() < 20
    np.testing.assert_allclose(model.predict_on_batch((x, table)), theirs, atol=1e-4)


def test_from_a_table_to_predictions(tmp_path, capsys):
    dataset = packed(tmp_path)
    objective, columns = objective_of(dataset), TableColumns(training_rows(dataset), 1e-2)

    def network(context):
        images, inputs = columns.inputs(context)
        features = columns.join(keras.layers.GlobalAveragePooling2D()(images), inputs)
        return keras.Model(inputs, objective.head(features))

    options = {"default_epochs": 8, "base_learning_rate": 2e-2}
    job = baseline_job(network, objective, dataset, augment=tpufit.augment.RandomFlip(), **options)
    # A metric is tried on a few examples before the first step, with validation's own program.
    run = tpufit.fit(dataclasses.replace(job, metric="log_loss"), tmp_path / "run")
    said = capsys.readouterr().err
    assert said.count("Compiling the forward pass ...") == 1 and "shapes are new" not in said
    predictor = tpufit.Predictor(tpufit.export(run, tmp_path / "bundle", onnx=True))
    outputs = predictor.predict(tmp_path / "raw", table=tmp_path / "raw/train.csv")
    np.testing.assert_allclose(outputs, run.predict(dataset), atol=1e-5)
    assert np.mean(outputs.argmax(1) == (np.array(AGES) >= 40)) > 0.85
