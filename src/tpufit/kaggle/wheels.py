"""The wheels that a notebook installs from its dataset."""

import base64
import hashlib
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import tpufit
from tpufit.console import announce
from tpufit.errors import TpufitError

# PyPI's builds moved to CUDA 13 after these.
ONNX_RUNTIMES = {12: "onnxruntime-gpu>=1.21,<1.26", 13: "onnxruntime-gpu>=1.28"}

# pip does not take one manylinux tag to include the older ones.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36))]


def download_wheels(folder: Path, requirements: Sequence[str], python: str) -> None:
    """Fetch them, with all they depend on, for Kaggle's machines and not for this one."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--disable-pip-version-check", "--dest", str(folder), "--python-version", python]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    with announce(f"Downloading the wheels of {', '.join(requirements)}"):
        pip = subprocess.run([*command, *requirements], capture_output=True, text=True, check=False)
    if pip.returncode != 0:
        raise TpufitError(
            "download-failed",
            f"pip could not fetch wheels for Python {python}: {pip.stderr.strip()[-500:]}",
            "Nothing was written. This needs pip and a network; --no-wheels does without both.",
        )


def write_own_wheel(folder: Path) -> Path:
    """This very tpufit, so that a notebook runs the code that packed its data."""
    package, name = Path(tpufit.__file__).parent, f"tpufit-{tpufit.__version__}"
    contents = {
        file.relative_to(package.parent).as_posix(): file.read_bytes()
        for file in sorted(package.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }
    installed = metadata.distribution("tpufit")
    described = {
        "METADATA": installed.read_text("METADATA") or "",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: tpufit\n"
        "Root-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
    }
    contents |= {f"{name}.dist-info/{file}": text.encode() for file, text in described.items()}
    record = [f"{file},sha256={_digest(data)},{len(data)}" for file, data in contents.items()]
    record.append(f"{name}.dist-info/RECORD,,")
    contents[f"{name}.dist-info/RECORD"] = "\n".join(record).encode()
    path = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for file, data in contents.items():
            wheel.writestr(file, data)
    return path


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
