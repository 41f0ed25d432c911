"""Every test runs offline, on 8 simulated devices; child processes inherit the switches."""

import atexit
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

_cache = tempfile.mkdtemp(prefix="tpufit-test-cache-")
atexit.register(shutil.rmtree, _cache, ignore_errors=True)
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    KERAS_BACKEND="jax",
    TPUFIT_CACHE=_cache,
    # Without these, libtpu, google-auth, gcsfs and tensorstore probe the cloud metadata address.
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GOOGLE_AUTH_TOKEN_FOR_TESTING="unused",
)
for _credentials in ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"):
    os.environ.pop(_credentials, None)
# A shell starts its background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TPUFIT_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}; set TPUFIT_TEST_DATA")
    return folder.resolve()
