"""Run the command line in this process (quick) or in its own (as a user does)."""

import json
import subprocess
import sys

from typer.testing import CliRunner

from tpufit.cli import app


def invoke(*arguments, input=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)


def invoke_json(*arguments, exit_code=0):
    result = invoke(*arguments, "--json")
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def spawn(*arguments, **options):
    command = [sys.executable, "-m", "tpufit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
