import asyncio
import types

import pytest
from support.buckets import emulated_bucket


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """An emulated bucket, with train.py in the working folder."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").write_text("job = None\n")
    monkeypatch.chdir(tmp_path / "project")
    with emulated_bucket() as bucket:
        no_waiting = types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0))
        monkeypatch.setattr("gcsfs.retry.asyncio", no_waiting)
        yield bucket
