"""Import this first: it keeps libtpu and Google's clients away from the cloud metadata address."""

import os

os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GOOGLE_AUTH_TOKEN_FOR_TESTING="unused",
)
