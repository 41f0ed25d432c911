"""Environment variables that keep a framework from the TPU."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from tpufit.diagnosis.findings import Finding

_SHOWN = re.compile(r"TPU_|JAX_|XLA_FLAGS|LIBTPU_|PJRT_|CLOUD_TPU|COLAB_TPU|XRT_|ISTPUVM")
_SECRET = re.compile(r"TOKEN|SECRET|KEY|PASSWORD")
_FAILED_LOOKUP = re.compile(r"warning|could not determine|<!?(?:html|doctype)|\berror\b", re.I)


def relevant(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(environment.items())
        if _SHOWN.match(name) and not _SECRET.search(name)
    }


def excludes_tpu(environment: Mapping[str, str]) -> str | None:
    """The variable that tells JAX to leave the TPU alone, if one does."""
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        if environment.get(name) and "tpu" not in environment[name].lower():
            return name
    return None


def check_variables(environment: Mapping[str, str], has_chips: bool) -> list[Finding]:
    findings = []
    if faults := dict(_faults(relevant(environment))):
        lines = [f"{name}={environment[name][:120]!r} {why}." for name, why in faults.items()]
        message = "\n".join(["These variables mislead libtpu.", *lines])
        findings.append(Finding("bad-tpu-environment", message, _unset(*faults), "error"))
    retired = [name for name in ("COLAB_TPU_ADDR", "XRT_TPU_CONFIG") if environment.get(name)]
    retired += ["TPU_NAME"] * environment.get("TPU_NAME", "").startswith("grpc://")
    if retired:
        message = f"{', '.join(retired)} points at a TPU Node, a design that is retired."
        findings.append(Finding("legacy-tpu-setup", message, _unset(*retired)))
    if has_chips and (name := excludes_tpu(environment)):
        message = f"{name}={environment[name]!r} keeps JAX from this machine's TPU."
        findings.append(Finding("cpu-fallback", message, _unset(name), "error"))
    return findings


def _faults(variables: dict[str, str]) -> Iterator[tuple[str, str]]:
    for addresses, bounds in (
        ("TPU_WORKER_HOSTNAMES", "TPU_HOST_BOUNDS"),
        ("TPU_PROCESS_ADDRESSES", "TPU_PROCESS_BOUNDS"),
    ):
        sizes = variables.get(bounds, "")
        if addresses in variables and re.fullmatch(r"\d+(?:,\d+)*", sizes):
            wanted, listed = math.prod(map(int, sizes.split(","))), variables[addresses].split(",")
            if len(listed) != wanted:
                yield addresses, f"lists {len(listed)}, but {bounds} asks for {wanted}"
    for name, value in variables.items():
        if name.startswith("TPU_") and "LOG" not in name and _FAILED_LOOKUP.search(value):
            yield name, "holds the text of a failed metadata look-up"
    if (library := variables.get("TPU_LIBRARY_PATH")) and not Path(library).exists():
        yield "TPU_LIBRARY_PATH", "names a file that does not exist"


def _unset(*names: str) -> str:
    popped = "; ".join(f'os.environ.pop("{name}", None)' for name in names)
    return (
        f"In a shell:\nunset {' '.join(names)}\nIn a notebook, first of all:\nimport os; {popped}"
    )
