"""`setup`: choose the backend, find the hardware, and say what the process runs on."""

import contextlib
import contextvars
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from tpufit.console import format_bytes, silence
from tpufit.errors import TpufitError, check_choice, check_count, option
from tpufit.files import cache_folder
from tpufit.hardware.detection import tpu_chips
from tpufit.hardware.libtpu import Pair
from tpufit.inference.held_tpu import tpu_optional
from tpufit.runtime.cluster import join_hosts
from tpufit.runtime.collector import collecting_seldom
from tpufit.runtime.postponed_imports import UNUSED_BY_TRAINING, postponing

_COMPILE_CACHE_BYTES = 2 << 30
# The least that a file takes of a disk.
_BLOCK_BYTES = 4096
_HELD = re.compile(
    r"(TPU|libtpu\S*)( is)? already in use|Device or resource busy|libtpu multi-?process lockfile"
)


@dataclass(frozen=True)
class Machine:
    """What `setup` found. `memory_bytes` is per device, or the host's memory on CPU.

    Example:
        machine = tpufit.setup()
        batch_size = 16 * machine.device_count
    """

    platform: str
    device_kind: str
    device_count: int
    memory_bytes: int
    precision: str
    host_count: int

    def __str__(self) -> str:
        kind, memory = self.device_kind, f"{format_bytes(self.memory_bytes)} each"
        if self.platform == "cpu":
            kind = "CPU" if self.device_count == self.host_count else "simulated CPU device"
            memory = f"{format_bytes(self.memory_bytes)} of host memory"
        hosts = f" on {self.host_count} hosts" if self.host_count > 1 else ""
        return f"{self.device_count} x {kind}{hosts}, {memory}, {self.precision}"


_machine: Machine | None = None
_is_only_checking = contextvars.ContextVar("is_only_checking", default=False)


@collecting_seldom()
def setup(
    *,
    require: str | None = None,
    simulate: int | None = None,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_index: int | None = None,
) -> Machine:
    """Prepare JAX and Keras and print once what they run on. Call it before `import keras`.

    Example:
        machine = tpufit.setup()  # With require="tpu", anything else is an error.

    Args:
        require: "tpu", "gpu" or "cpu": fail unless that is what JAX found.
        simulate: Use this many virtual CPU devices instead of the hardware.
        coordinator: HOST:PORT of host 0, for several hosts that are not one TPU slice.
        hosts: How many processes train together.
        host_index: Which of them this is, from 0.
    """
    global _machine
    check_choice("require", require, (None, "tpu", "gpu", "cpu"))
    if require == "tpu" and _is_only_checking.get():
        require = None
    select_jax_backend()
    if simulate is not None:
        _simulate_devices(check_count("simulate", simulate))
    enable_compile_cache()
    # A script that is only being read must not join the hosts of a job that trains here.
    needs_chips = simulate is None and not _is_only_checking.get()
    join_hosts(coordinator, hosts, host_index, look_for_slice=needs_chips)
    devices = _find_devices()
    platform = devices[0].platform
    chose_cpu = not needs_chips or require == "cpu"
    if platform != "tpu" and (require == "tpu" or (not chose_cpu and tpu_chips())):
        raise _no_tpu_error(platform)
    if require not in (None, platform):
        raise TpufitError(
            "accelerator-mismatch",
            f"A {require} is required, but JAX runs on {platform}.",
            'For a GPU, select one in the notebook\'s settings and pip install "jax[cuda12]". '
            "For the CPU, set JAX_PLATFORMS=cpu.",
        )

    import jax

    with postponing(UNUSED_BY_TRAINING, importer="keras"):
        import keras

    from tpufit.models.keras import portable_kernels
    from tpufit.runtime import cpu_kernels

    portable_kernels.install()
    cpu_kernels.install()
    if keras.config.dtype_policy().name == "float32":
        keras.config.set_dtype_policy(default_precision(devices[0]))
    known = _machine
    _machine = Machine(
        platform=platform,
        device_kind=devices[0].device_kind,
        device_count=len(devices),
        memory_bytes=_memory_bytes(),
        precision=keras.config.dtype_policy().name,
        host_count=jax.process_count(),
    )
    if jax.process_index() != 0:
        silence()
    elif _machine != known:
        print(f"tpufit: {_machine}", flush=True)
    return _machine


@contextlib.contextmanager
def tpu_not_required() -> Iterator[None]:
    """Let a script that insists on a TPU be loaded without one, to check or export it."""
    token = _is_only_checking.set(True)
    try:
        with tpu_optional():
            yield
    finally:
        _is_only_checking.reset(token)


def keep_bad_libtpu_out() -> None:
    """JAX loads libtpu just to look for chips, and a mismatched one can crash the process."""
    import jax

    if jax.config.values["jax_platforms"] or tpu_chips() or not Pair.installed().is_mismatched:
        return
    if not metadata.entry_points(group="jax_plugins"):  # Those bring GPUs, which must stay.
        jax.config.update("jax_platforms", "cpu")


def ensure_setup() -> Machine:
    return _machine or setup()


def select_jax_backend() -> None:
    keras = sys.modules.get("keras")
    backend = "jax" if keras is None else keras.backend.backend()
    if backend != "jax":
        raise TpufitError(
            "wrong-backend",
            f"Keras is already imported, on the {backend} backend; tpufit needs jax.",
            "Restart Python and call tpufit.setup() before importing keras or tensorflow, "
            "or set KERAS_BACKEND=jax.",
        )
    os.environ["KERAS_BACKEND"] = "jax"


def default_precision(device: Any) -> str:
    # GPUs compute in bfloat16 from Ampere on; Kaggle's T4 would only emulate it.
    capability = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    is_recent_gpu = device.platform == "gpu" and capability.isdecimal() and int(capability) >= 8
    return "mixed_bfloat16" if device.platform == "tpu" or is_recent_gpu else "float32"


def _simulate_devices(count: int) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        if (jax.default_backend(), jax.local_device_count()) != ("cpu", count):
            raise TpufitError(
                "already-started",
                f"JAX has already started with {jax.local_device_count()} "
                f"{jax.default_backend()} device(s), so it cannot simulate {count}.",
                "Restart Python and call tpufit.setup(simulate=...) first.",
            ) from None


def enable_compile_cache() -> None:
    import jax

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # Building a model runs dozens of small programs, which add up at every restart.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder() / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs compile time and nothing else.
    trim_compile_cache(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))


def trim_compile_cache(folder: Path, limit: int = _COMPILE_CACHE_BYTES) -> None:
    """Drop the programs that were used longest ago.

    JAX's own limit reads every entry at each compile, and fails on those written without it.
    """
    entries = []
    with contextlib.suppress(OSError):  # Another process may be at it too.
        for file in folder.glob("*-cache"):
            status = file.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, file))
        for _, size, file in sorted(entries, reverse=True):
            if (limit := limit - max(size, _BLOCK_BYTES)) < 0:
                file.unlink(missing_ok=True)


def _find_devices() -> list[Any]:
    import jax

    try:
        return list(jax.devices())
    except RuntimeError as error:
        raise TpufitError(
            "tpu-busy" if _HELD.search(str(error)) else "backend-failed",
            f"JAX could not start its devices: {error}",
            "Run `tpufit doctor` for the cause. A TPU serves one process at a time, "
            "and stays busy for up to 30 s after that process ends.",
        ) from error


def _no_tpu_error(platform: str) -> TpufitError:
    import jax

    chips = tpu_chips()
    if not chips:
        return TpufitError(
            "accelerator-mismatch",
            f"A TPU is required, but this machine has none on its PCI bus; JAX runs on {platform}.",
            "Kaggle: Settings > Accelerator > TPU. Colab: Runtime > Change runtime type.",
        )
    seen = f"This machine has {len(chips)} TPU {chips[0]} chip(s), but JAX runs on {platform}"
    platforms = jax.config.values["jax_platforms"]
    if platforms and "tpu" not in platforms:
        cause = f"JAX_PLATFORMS is {platforms!r}"
        fix = f"Unset JAX_PLATFORMS. To use the CPU on purpose, pass {option('require', 'cpu')}."
    elif importlib.util.find_spec("libtpu") is None:
        cause = "libtpu is not installed"
        fix = f'Run pip install "jax[tpu]=={jax.__version__}" and restart Python.'
    else:
        cause = "libtpu could not open them, most often because another process holds them"
        fix = "Run `tpufit doctor` to see which process, stop it and restart Python."
    return TpufitError("cpu-fallback", f"{seen}: {cause}.", fix)


def _memory_bytes() -> int:
    import jax

    statistics = jax.local_devices()[0].memory_stats() or {}
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(statistics.get("bytes_limit", host_bytes))
