"""Compare a bundle's outputs with the model's."""

import numpy as np

from tpufit.data.columns import Arrays
from tpufit.errors import EXIT_NEGATIVE_VERDICT, TpufitError

FLOAT32_TOLERANCE = 1e-4
# bfloat16 keeps 8 bits, and accelerators multiply float32 matrices in it too.
REDUCED_PRECISION_TOLERANCE = 0.1


def relative_difference(actual: Arrays, expected: Arrays) -> float:
    """The largest difference in any output, as a share of that output's largest magnitude."""
    if {n: a.shape for n, a in actual.items()} != {n: a.shape for n, a in expected.items()}:
        return float("inf")
    shares = []
    for name, wanted in expected.items():
        wanted, got = wanted.astype(np.float64), actual[name].astype(np.float64)
        # Masked logits may be infinite on both sides, and must not set the scale.
        differing = got != wanted
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-30)
        shares.append(np.abs(got[differing] - wanted[differing]).max(initial=0) / scale)
    return float(np.max(shares))


def require_agreement(what: str, actual: Arrays, expected: Arrays, tolerance: float) -> float:
    difference = relative_difference(actual, expected)
    if not difference <= tolerance:
        raise TpufitError(
            "export-mismatch",
            f"{what} by {difference:.2g} of the output's scale; the limit is {tolerance:.2g}.",
            "No bundle was written. Look for layers that are random at inference, or whose "
            "get_config leaves out a setting; passing the job avoids the config.",
            EXIT_NEGATIVE_VERDICT,
        )
    return difference
