"""One owner at a time for something in a bucket, where no lock ends with its process.

The owner rewrites a small object every 20 seconds, and a lease that is a minute old is free.
Ages are by the server's clock. The owner also locks a local file, so on its own machine a
successor knows at once whether it is alive.
"""

import contextlib
import fcntl
import json
import socket
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from tpufit.console import say
from tpufit.storage.bucket_path import BucketPath, Stored

RENEW_SECONDS = 20.0
EXPIRY_SECONDS = 60.0


class Lease:
    """The lease `name` in `folder`. After a failed `acquire`, `holder` names its machine."""

    def __init__(self, folder: BucketPath, name: str) -> None:
        self.holder = ""
        self._folder, self._object = folder, folder / name
        self._id = uuid.uuid4().hex
        self._cleanup = contextlib.ExitStack()

    def acquire(self) -> bool:
        now = self._folder.require_writable()
        stored, owner = self._read()
        self.holder = str(owner.get("host", "another machine"))
        if stored and not self._is_abandoned(stored, owner, now - stored.updated):
            return False
        if stored and self._object.stat() is None:
            stored = None  # Its owner released it while we waited.
        sign = _sign_of_life(self._id)
        fcntl.flock(self._cleanup.enter_context(sign.open("w")), fcntl.LOCK_EX)
        self._cleanup.callback(sign.unlink, missing_ok=True)
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self._cleanup)
            if is_ours := self._write(stored.generation if stored else 0):
                on_failure.pop_all()
        return is_ours

    def renew(self) -> bool:
        """False if another process has taken over."""
        stored, owner = self._read()
        if stored and owner.get("id") != self._id:
            return False
        return self._write(stored.generation if stored else 0)

    def release(self) -> None:
        with self._cleanup:
            if self._read()[1].get("id") == self._id:
                self._object.delete()

    def _is_abandoned(self, stored: Stored, owner: dict[str, Any], age: float) -> bool:
        if age >= EXPIRY_SECONDS:
            return True
        sign = _sign_of_life(str(owner.get("id")))
        try:
            with sign.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                sign.unlink()
            return True
        except BlockingIOError:
            return False
        except OSError:
            pass
        wait = EXPIRY_SECONDS - age
        say(f"{self.holder} was using {self._folder}; waiting up to {wait:.0f} s to see if it is.")
        deadline = time.monotonic() + wait
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, RENEW_SECONDS / 10))
            latest = self._object.stat()
            if latest is None or latest.generation != stored.generation:
                return latest is None
        return True

    def _read(self) -> tuple[Stored | None, dict[str, Any]]:
        stored = self._object.stat()
        with contextlib.suppress(ValueError, TypeError):
            return stored, dict(json.loads((stored and self._object.read()) or b""))
        return stored, {}

    def _write(self, generation: int) -> bool:
        owner = {"version": 1, "id": self._id, "host": socket.gethostname()}
        # A retry of a write whose reply was lost fails its own condition, so only a read can tell.
        with contextlib.suppress(FileExistsError):
            self._object.write(json.dumps(owner).encode(), if_generation=generation)
        return self._read()[1].get("id") == self._id


def _sign_of_life(lease_id: str) -> Path:
    return Path(tempfile.gettempdir(), f"tpufit-lease-{''.join(filter(str.isalnum, lease_id))}")
