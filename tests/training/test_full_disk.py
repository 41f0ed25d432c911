import resource
import signal

import keras
import pytest
from support import resumable_job
from support.runs import last_checkpoint, saved_steps

import tpufit


def test_a_full_disk_loses_nothing_already_saved(tmp_path):
    run_dir = tmp_path / "run"
    tpufit.fit(resumable_job.job(tmp_path, epochs=2, callbacks=()), run_dir, checkpoint_every=6)
    before = last_checkpoint(run_dir)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN

    def fill_disk(logs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))

    callbacks = [keras.callbacks.LambdaCallback(on_test_end=fill_disk)]
    try:
        with pytest.raises(tpufit.TpufitError) as error:
            tpufit.fit(resumable_job.job(tmp_path, epochs=3, callbacks=callbacks), run_dir)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.code == "disk-full"
    assert (saved_steps(run_dir), last_checkpoint(run_dir)) == ([6, 12], before)
    assert tpufit.fit(resumable_job.job(tmp_path, epochs=3, callbacks=()), run_dir).step == 18
