"""The start-up and shutdown scripts. Whatever varies is base64, so none of it is shell syntax."""

import base64
import importlib.resources
import json
from typing import Any

_PREAMBLE = """\
#!/bin/bash
set -eu
home="${TPUFIT_WORKER_HOME:-/var/lib/tpufit}"
"""

_STARTUP = """\
umask 077
mkdir -p "$home"
cd "$home"
export HOME="${{HOME:-$home}}"
base64 --decode > worker.py <<'END-OF-FILE'
{worker}END-OF-FILE
base64 --decode > config.json <<'END-OF-FILE'
{config}END-OF-FILE
nohup python3 -u worker.py >> log 2>&1 < /dev/null &
"""

# Compute Engine allows 30 seconds at most, and promises none.
SHUTDOWN_SCRIPT = f"""{_PREAMBLE}\
[ -e "$home/pid" ] || exit 0
kill -TERM "$(cat "$home/pid")"
for _ in $(seq 140); do
    [ -e "$home/pid" ] || exit 0
    sleep 0.2
done
"""


def startup_script(config: dict[str, Any]) -> str:
    worker = importlib.resources.files("tpufit.cloud").joinpath("worker.py").read_bytes()
    return _PREAMBLE + _STARTUP.format(
        worker=base64.encodebytes(worker).decode(),
        config=base64.encodebytes(json.dumps(config, indent=1).encode()).decode(),
    )
