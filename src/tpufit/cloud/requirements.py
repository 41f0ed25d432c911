"""What a TPU host must install: the packages that the job uses here, at the same versions."""

import ast
import contextlib
import re
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from tpufit.console import say

_ALWAYS = ("jax", "jaxlib", "gcsfs", "google-crc32c", "tensorstore")
_UNUSED_IN_TRAINING = re.compile(r"""extra == ['"](dev|cloud|tpu|onnx)['"]""")
_NAME = re.compile(r"^\s*([A-Za-z0-9][\w.-]*)", re.MULTILINE)


def pinned_requirements(scripts: Iterable[Path], users_own: str) -> list[str]:
    """Pins for tpufit's dependencies and the scripts' imports, but for those in `users_own`."""
    declared = (r for r in metadata.requires("tpufit") or () if not _UNUSED_IN_TRAINING.search(r))
    names = {*_ALWAYS, *_NAME.findall("\n".join(declared))}
    if modules := _outside_imports(scripts) - {"tpufit", *names}:
        providers = metadata.packages_distributions()
        names.update(name for module in modules for name in providers.get(module, ()))
    left_out = {"tpufit", *map(_normalised, _NAME.findall(users_own))} - {"jax"}
    pins = []
    for name in sorted(set(map(_normalised, names)) - left_out):
        with contextlib.suppress(metadata.PackageNotFoundError):
            package = metadata.distribution(name)
            if re.search('"(dir|vcs)_info"', package.read_text("direct_url.json") or ""):
                say(f"Warning: {name} is not from an index, so name it in requirements.txt.")
                continue
            # The TPU extra brings the libtpu that matches.
            extra = "[tpu]" if name == "jax" else ""
            pins.append(f"{name}{extra}=={package.version.partition('+')[0]}")
    return pins


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _outside_imports(scripts: Iterable[Path]) -> set[str]:
    """The top-level modules that the scripts import, also through the modules beside them."""
    outside, seen = set(), set()
    waiting = [(script, script.parent) for script in scripts]
    while waiting:
        file, search_folder = waiting.pop()
        if file in seen:
            continue
        seen.add(file)
        for module in _imports(file) - sys.stdlib_module_names:
            local = [*search_folder.glob(f"{module}.py"), *search_folder.glob(f"{module}/**/*.py")]
            waiting += [(found, search_folder) for found in local]
            if not local:
                outside.add(module)
    return outside


def _imports(file: Path) -> set[str]:
    modules: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError):  # Checking the job reports these.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules}
