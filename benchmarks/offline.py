"""Import this first: it keeps libtpu and Google's clients away from the cloud metadata address.

A benchmark runs on the CPU. Those that say so take a GPU with JAX_PLATFORMS=cuda.
"""

import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(
    # JAX would take three quarters of a GPU that it shares with a peer.
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GOOGLE_AUTH_TOKEN_FOR_TESTING="unused",
)
