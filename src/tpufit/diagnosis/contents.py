"""Tell a notebook from a script from a log, by content where the name does not say."""

import gzip
import re
import zlib
from pathlib import Path

from tpufit.diagnosis.findings import Diagnosis
from tpufit.diagnosis.log_text import decode
from tpufit.diagnosis.logs import examine_log
from tpufit.diagnosis.notebook_cells import parse_cell, read_notebook, read_script
from tpufit.diagnosis.notebooks import examine_code
from tpufit.errors import TpufitError

_NOTEBOOK = re.compile(r'\s*\{(?=.*"cell_type"\s*:)(?=.*"(?:cells|worksheets)"\s*:)', re.DOTALL)
_IMPORT = re.compile(r"^(?:import \w|from [\w.]+ import )", re.MULTILINE)
_CONTROL = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")


def examine_content(content: bytes, path: Path | None) -> Diagnosis:
    """Examine what was read from `path`, or from standard input if that is None."""
    name = path or "The input"
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            message = f"{name} is a damaged gzip file: {error}."
            raise TpufitError("bad-argument", message, "Copy it again.") from error
    text = decode(content)
    if len(_CONTROL.findall(text[:4000])) > max(4, len(text[:4000]) / 50):
        raise TpufitError(
            "bad-argument",
            f"{name} is not text.",
            "Pass a log, a notebook, a script, a run or a packed dataset. "
            "Pack raw data first, with `tpufit pack`.",
        )
    suffix = path.suffix.lower() if path else ""
    if suffix == ".ipynb" or _NOTEBOOK.match(text):
        return examine_code(read_notebook(text, path), "notebook")
    if suffix == ".py" or (suffix != ".log" and _reads_as_python(text)):
        return examine_code(read_script(text, path), "script")
    return examine_log(text)


def _reads_as_python(text: str) -> bool:
    return (
        len(text) < 1e6 and bool(_IMPORT.search(text)) and not parse_cell(None, text).unread_lines
    )
