"""Checkpoints hold only what changes."""

import json
import math
import shutil

import jax
import keras
import numpy as np
import pytest
from support.frozen_jobs import TOKENS, X, keras_job, lora_job
from support.language_models import save_language_model
from support.programs import program_of
from support.runs import last_checkpoint, snapshot_of

import tpufit
from tpufit.inference.held_tpu import exact_device
from tpufit.models.stored import read_model
from tpufit.program.plan import Plan
from tpufit.runs.record import RunRecord
from tpufit.training.best_epoch import KeepBestEpoch
from tpufit.training.run_weights import read_weights

WIDTH = 203


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def elements(variables):
    return sum(math.prod(variable.shape) for variable in variables)


def stored_weights(run_dir, **options):
    record, model = RunRecord.read(run_dir), read_model(run_dir)
    return read_weights(run_dir, record, model, exact_device(), **options)[0]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tpufit.fit(keras_job(WIDTH), tmp_path_factory.mktemp("keras") / "run")


def test_frozen_layers_are_stored_once(whole):
    frozen = 4 * WIDTH**2
    assert 0.8 * frozen < size_of(whole.path / "frozen") < 1.2 * frozen
    # Though a callback holds a copy of all the weights.
    assert size_of(whole.path / "checkpoints") + size_of(whole.path / "final") < frozen / 3
    trainable, others = stored_weights(whole.path)
    variables = [*whole.model.trainable_variables, *whole.model.non_trainable_variables]
    for stored, variable in zip([*trainable, *others], variables, strict=True):
        np.testing.assert_array_equal(stored, variable.value)


def test_a_copy_resumes_exactly(whole, tmp_path):
    tpufit.fit(keras_job(WIDTH, epochs=1), tmp_path / "first")
    run = tpufit.fit(keras_job(WIDTH), tmp_path / "run", resume_from=tmp_path / "first")
    assert last_checkpoint(run.path) == last_checkpoint(whole.path)
    np.testing.assert_array_equal(run.predict(X), whole.predict(X))


def test_a_frozen_weight_that_a_callback_edits_is_saved(whole, tmp_path):
    class Doubling(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.layers[1].kernel.assign(self.model.layers[1].kernel * 2)

    run_dir = shutil.copytree(whole.path, tmp_path / "run")
    job = keras_job(WIDTH, epochs=4, callbacks=[Doubling()])
    job.callbacks[0].restore_best_weights = False
    tpufit.fit(job, run_dir)
    np.testing.assert_array_equal(stored_weights(run_dir)[1][2], whole.model.layers[1].kernel * 2)


def test_a_run_without_its_frozen_weights_is_refused_and_left_alone(whole, tmp_path):
    run_dir = shutil.copytree(whole.path, tmp_path / "run", ignore=shutil.ignore_patterns("frozen"))
    before = snapshot_of(run_dir)
    with pytest.raises(tpufit.TpufitError, match="frozen") as error:
        tpufit.fit(keras_job(WIDTH, epochs=4), run_dir)
    assert (error.value.code, snapshot_of(run_dir)) == ("damaged-run", before)


def test_a_folder_of_the_users_is_not_taken_for_frozen_weights(tmp_path):
    (tmp_path / "frozen" / "0").mkdir(parents=True)
    with pytest.raises(tpufit.TpufitError, match="frozen is in the way"):
        tpufit.fit(keras_job(), tmp_path)


def test_a_step_in_microbatches_makes_no_copy_of_frozen_weights():
    def build():
        model = keras_job(1024).model()
        model.compile("adam", lambda y, outputs: abs(y - outputs).sum())
        return model

    plan = Plan(microbatches=2)
    call = program_of(build, (X, X[:, :1]), plan, jax.devices()[:1]).train_call()
    memory = call.step.executable(call.carried, call.batch, *call.static).memory_analysis()
    frozen = 4 * 1024**2
    assert memory.temp_size_in_bytes < frozen / 2 and memory.alias_size_in_bytes > frozen


def test_a_finished_fold_keeps_its_frozen_weights(tmp_path):
    job = keras_job(epochs=1)
    first = tpufit.cross_validate(job, tmp_path, folds=2)
    assert tpufit.cross_validate(job, tmp_path, folds=2).fold_scores == first.fold_scores
    assert not (tmp_path / "fold0" / "checkpoints").exists()
    assert stored_weights(tmp_path / "fold0")[1][2].shape == (32, 32)


def tuning(base, epochs, *callbacks):
    validation = ({"input_ids": TOKENS[:8]}, TOKENS[:8, -1] % 2)
    options = {"validation": validation, "callbacks": [KeepBestEpoch(None), *callbacks], "ema": 0.9}
    return lora_job(base, epochs, rank=8, precision="mixed_bfloat16", sharding="fsdp", **options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    pytest.importorskip("peft")
    # Eight devices can share its embeddings only with padding.
    sizes = {"num_hidden_layers": 1, "vocab_size": 701, "hidden_size": 28, "head_dim": 8}
    return save_language_model(tmp_path_factory.mktemp("base"), **sizes)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """A run of two epochs, and a copy of it from when it had one."""
    folder = tmp_path_factory.mktemp("lora")

    class Copying(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            shutil.copytree(folder / "run", folder / "half", ignore=shutil.ignore_patterns("4"))

    return tpufit.fit(tuning(base, 2, Copying()), folder / "run"), folder / "half"


def test_a_lora_run_holds_no_copy_of_its_base(tuned, base):
    run, variables = tuned[0], tuned[0]._program.variables
    needed = 4 * elements([*variables.trainable, *variables.optimizer])
    assert size_of(run.path / "checkpoints" / "4") < 2 * needed
    assert size_of(run.path / "frozen") < size_of(base) / 10
    record = json.loads((run.path / "run.json").read_bytes())
    assert (record["version"], record["base"]["name"]) == (2, str(base))


def test_a_base_is_in_bfloat16_and_has_no_other_state(tuned, base):
    import safetensors.torch

    run, variables = tuned[0], tuned[0]._program.variables
    dtypes = {(len(v.shape), v.dtype) for v in variables.non_trainable if v.name == "weight"}
    assert dtypes == {(2, "bfloat16"), (1, "float32")}
    assert elements(variables.optimizer) < 2.05 * elements(variables.trainable)
    assert sum(v.name == "weight" for v in variables.averaged) == len(variables.trainable)
    given = safetensors.torch.load_file(base / "model.safetensors")["model.embed_tokens.weight"]
    assert run.state_dict()["base_model.model.model.embed_tokens.weight"].equal(given)


def test_a_lora_run_resumes_exactly_from_a_base_that_has_moved(tuned, base, tmp_path):
    moved = shutil.copytree(base, tmp_path / "moved")
    run = tpufit.fit(tuning(moved, 2), tmp_path / "run", resume_from=tuned[1])
    assert last_checkpoint(run.path) == last_checkpoint(tuned[0].path)
    assert RunRecord.read(run.path).base["name"] == str(moved)
    shutil.rmtree(moved)
    with pytest.raises(tpufit.TpufitError, match="moved is no folder"):
        stored_weights(run.path)
    assert stored_weights(run.path, with_base=False)[1][0] is None
    assert stored_weights(run.path, base=base)[1][0].shape == (701, 28)


def test_another_base_is_refused(tuned, tmp_path):
    sizes = {"num_hidden_layers": 1, "vocab_size": 701, "hidden_size": 28, "head_dim": 8}
    other, before = save_language_model(tmp_path, seed=1, **sizes), snapshot_of(tuned[0].path)
    with pytest.raises(tpufit.TpufitError, match="was trained on the base model") as error:
        tpufit.fit(tuning(other, 3), tuned[0].path)
    assert (error.value.code, snapshot_of(tuned[0].path)) == ("run-mismatch", before)
    with pytest.raises(tpufit.TpufitError, match="another base model"):
        stored_weights(tuned[0].path, base=other)
