"""Every test runs offline, on 8 simulated devices; child processes inherit the switches."""

import atexit
import gc
import os
import shutil
import signal
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import settings
from packaging.version import Version

# Workers take files in this order, so that neither is left alone with a slow one at the end.
_SLOW_FIRST = (
    "pytorch",
    "recipes",
    "release",
    "training",
    "exporting",
    "cli",
    "cloud",
    "planning",
    "program",
    "runs",
)

_cache = tempfile.mkdtemp(prefix="tpufit-test-cache-")
atexit.register(shutil.rmtree, _cache, ignore_errors=True)
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    KERAS_BACKEND="jax",
    TPUFIT_CACHE=_cache,
    # Most programs here run for far less time than they compile. See `full_optimisation`.
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    # The workers already fill the cores, and idle threads of these libraries spin.
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    # Without these, libtpu, google-auth, gcsfs and tensorstore probe the cloud metadata address.
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GOOGLE_AUTH_TOKEN_FOR_TESTING="unused",
)
# The older code generator takes half the time. XLA aborts on a flag that it does not know.
if Version(metadata.version("jaxlib")) < Version("0.11"):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
for _credentials in ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"):
    os.environ.pop(_credentials, None)
# A shell starts its background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

# Importing and tracing make millions of objects that stay, which each collection would visit.
gc.set_threshold(50_000, 10, 10)


def pytest_collection_modifyitems(items):
    rank = {folder: place for place, folder in enumerate(_SLOW_FIRST)}
    items.sort(key=lambda item: rank.get(item.path.parent.name, len(rank)))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def full_optimisation(monkeypatch):
    """Compile as users do: for a test that computes much, or that asks the TPU compiler."""
    import jax

    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def real_data():
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TPUFIT_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}; set TPUFIT_TEST_DATA")
    return folder.resolve()
