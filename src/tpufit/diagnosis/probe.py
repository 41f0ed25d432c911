"""Ask JAX for its devices in a child process, which may crash and frees the TPU when it ends."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

_MARK = "tpufit-probe:"
_SCRIPT = f"""
import json, jax
devices = jax.local_devices()
print("\\n{_MARK}" + json.dumps([devices[0].platform, devices[0].device_kind, len(devices)]))
"""
_SECONDS = 90


class Probe(NamedTuple):
    """What JAX saw. If it did not start, `failure` says how it ended and `platform` is empty."""

    platform: str = ""
    device_kind: str = ""
    devices: int = 0
    failure: str = ""
    output: str = ""

    def __str__(self) -> str:
        return self.failure or f"{self.devices} x {self.device_kind}"


def probe_jax(environment: Mapping[str, str], seconds: float = _SECONDS) -> Probe:
    try:
        # -P keeps a jax.py in the working folder from being run.
        child = subprocess.run(
            [sys.executable, "-P", "-c", _SCRIPT],
            env={**environment, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        output = (error.stderr or b"").decode(errors="replace")
        return Probe(failure=f"did not answer in {seconds:.0f} s", output=output)
    output = child.stderr.decode(errors="replace")
    _, mark, answer = child.stdout.decode(errors="replace").partition(_MARK)
    if mark:
        platform, kind, count = json.loads(answer.splitlines()[0])
        return Probe(platform, kind, count, output=output)
    if child.returncode < 0:
        return Probe(failure=f"crashed: {signal.strsignal(-child.returncode)}", output=output)
    last_lines = [line for line in output.splitlines() if "Error" in line] or output.splitlines()
    reason = last_lines[-1].strip()[:300] if last_lines else f"exit code {child.returncode}"
    return Probe(failure=f"failed: {reason}", output=output)
