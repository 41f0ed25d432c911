import contextlib
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tpufit import TpufitError
from tpufit.storage import lease, mirrors
from tpufit.storage.lease import Lease

ELSEWHERE = json.dumps({"version": 1, "id": "0" * 32, "host": "tpu-worker-0"}).encode()


def test_of_many_contenders_one_wins(bucket, root):
    contenders = [Lease(root, ".lease") for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(Lease.acquire, contenders))
    assert sum(won) == 1
    contenders[won.index(True)].release()
    assert bucket.contents() == {}


def test_a_lost_reply_does_not_lose_the_lease(bucket, root):
    bucket.fail(r"POST .* \.lease", "lost-reply", times=1)
    mine = Lease(root, ".lease")
    assert mine.acquire()
    mine.release()


def test_a_killed_owner_on_this_machine_is_replaced_without_waiting(bucket, root, capsys):
    script = (
        "import os; from tpufit.storage.lease import BucketPath, Lease;"
        f"held = Lease(BucketPath.of('{root}'), '.lease'); held.acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
    assert ".lease" in bucket.contents()
    mine = Lease(root, ".lease")
    assert mine.acquire()
    mine.release()
    assert "waiting" not in capsys.readouterr().err


def test_an_old_lease_from_another_machine_is_free(bucket, root, capsys):
    (root / ".lease").write(ELSEWHERE)
    bucket.backdate(".lease", "2020-01-01T00:00:00.000Z")
    mine = Lease(root, ".lease")
    assert mine.acquire()
    mine.release()
    assert "waiting" not in capsys.readouterr().err


def test_a_fresh_lease_from_another_machine_is_waited_out(root, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.0)
    started = time.time()
    (root / ".lease").write(ELSEWHERE)
    mine = Lease(root, ".lease")
    assert mine.acquire()
    mine.release()
    assert time.time() - started >= 1


def test_an_owner_on_another_machine_that_renews_keeps_it(root, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1.0)
    (root / ".lease").write(ELSEWHERE)
    renewal = threading.Thread(target=(root / ".lease").write, args=[ELSEWHERE])
    monkeypatch.setattr(lease, "say", lambda text: renewal.start())
    mine = Lease(root, ".lease")
    assert not mine.acquire()
    assert mine.holder == "tpu-worker-0"
    renewal.join()


def test_a_trainer_that_was_replaced_during_a_pause_writes_nothing_more(bucket, root, monkeypatch):
    with (
        pytest.raises(TpufitError, match=f"taken over {root}/run"),
        mirrors.mirrored(root / "run") as folder,
        contextlib.ExitStack() as stack,
    ):
        assert mirrors.claim(folder, stack)
        (root / "run/.lease").write(ELSEWHERE)
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.0)
        (folder / "run.json").write_text("{}")
    assert bucket.contents() == {"run/.lease": ELSEWHERE}
