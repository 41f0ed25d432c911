"""A good checkpoint is never thrown away, and a run is not started where it cannot be kept."""

import dataclasses
import errno
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.frozen_jobs import keras_job
from support.runs import saved_steps, snapshot_of

import tpufit
from tpufit.training import array_folder, room, survey
from tpufit.training.room import RunSizes, checkpoints_to_keep


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    return tpufit.fit(keras_job(epochs=2), folder, checkpoint_every=3).path


def fail_reads(monkeypatch, times):
    restore, left = ocp.CheckpointManager.restore, iter(range(times))

    def flaky(*arguments, **options):
        if next(left, None) is not None:
            raise OSError(errno.EIO, "Input/output error")
        return restore(*arguments, **options)

    monkeypatch.setattr(ocp.CheckpointManager, "restore", flaky)
    monkeypatch.setattr(array_folder, "_SECONDS_BEFORE_RETRIES", (0, 0))


def test_a_read_error_is_retried_and_proves_no_damage(trained, monkeypatch, capsys):
    before = snapshot_of(trained)
    fail_reads(monkeypatch, 5)
    with pytest.raises(tpufit.TpufitError, match="in 3 tries") as error:
        tpufit.fit(keras_job(epochs=2), trained)
    assert error.value.code == "read-failed"
    assert tpufit.fit(keras_job(epochs=2), trained).step == 6
    assert "is finished" in capsys.readouterr().err and snapshot_of(trained) == before


def test_no_deleting_of_an_unfinished_save_outlives_the_opening(tmp_path, monkeypatch):
    (unfinished := tmp_path / "7.orbax-checkpoint-tmp").mkdir()
    remove = shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda *a, **k: (time.sleep(0.1), remove(*a, **k)))
    with array_folder.ArrayFolder(tmp_path, 1):
        assert not unfinished.exists()


@given(st.integers(0, 11), st.integers(0, 11), st.sampled_from(["float32", "bfloat16", "int8"]))
def test_the_hash_sees_swapped_values(first, second, dtype):
    values = np.arange(12).astype(jnp.dtype(dtype))
    swapped = values.copy()
    swapped[[first, second]] = values[[second, first]]
    one, other = survey.survey([values.reshape(3, 4), swapped.reshape(3, 4)])
    assert one.checksum == other.checksum and (one.hash == other.hash) == (first == second)


def test_the_hash_is_the_same_on_the_host_and_in_padded_shards(monkeypatch):
    values = np.random.default_rng(0).normal(size=(13, 5)).astype("float32")
    on_host = survey.survey([values])
    monkeypatch.setattr(survey, "_MOST_ON_HOST", 0)
    by_row = jax.NamedSharding(
        jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows")
    )
    assert survey.survey([jax.device_put(np.pad(values, [(0, 3), (0, 0)]), by_row)]) == on_host


def leave_free(monkeypatch, free):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


@pytest.mark.parametrize(("gigabytes", "kept"), [(6, 2), (9, 1), (18, 0)])
def test_what_is_kept_fits_kaggles_output(gigabytes, kept, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(room, "KAGGLE_OUTPUT", tmp_path)
    leave_free(monkeypatch, 10**12)
    sizes = RunSizes(10**9, 2 * 10**9, gigabytes * 10**9, has_final=True)
    if kept:
        assert checkpoints_to_keep(sizes, tmp_path) == kept
        assert ("only the newest" in capsys.readouterr().err) == (kept == 1)
    else:
        with pytest.raises(tpufit.TpufitError, match=r"needs 19\.6 GiB, and Kaggle keeps 18\.6"):
            checkpoints_to_keep(sizes, tmp_path)


def test_a_small_disk_is_refused_before_training_or_gets_one_checkpoint(tmp_path, monkeypatch):
    leave_free(monkeypatch, 1000)
    with pytest.raises(tpufit.TpufitError, match="its disk has") as error:
        tpufit.fit(dataclasses.replace(keras_job(), seed=1), tmp_path)
    assert error.value.code == "disk-full" and not saved_steps(tmp_path)
    leave_free(monkeypatch, 11_500)
    tpufit.fit(keras_job(epochs=2), tmp_path, checkpoint_every=3)
    assert saved_steps(tmp_path) == [6]
