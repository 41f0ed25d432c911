"""Compare each pretrained network, in float32, with what recipes_reference.py recorded.

python benchmarks/recipes_parity.py REFERENCE
"""

import sys
from pathlib import Path

import numpy as np
import offline  # noqa: F401

import tpufit

TOLERANCE = 1e-4
PAD_ID, SEPARATOR_ID = 0, 102


def difference(name, inputs, expected):
    """The largest difference, as a share of the largest expected value."""
    from tpufit.recipes.networks.backbones import find_backbone
    from tpufit.recipes.networks.bert import Encoder

    if inputs.ndim == 4:
        model = find_backbone(f"hf://{name.partition('@')[0]}").build(inputs.shape[1:3], True)
        compared = ...
    else:
        model = Encoder(name).build(inputs.shape[1], pad_id=PAD_ID, separator_id=SEPARATOR_ID)
        compared = inputs != PAD_ID
    outputs = model.predict_on_batch(inputs)
    return np.abs(outputs - expected)[compared].max() / np.abs(expected[compared]).max()


if __name__ == "__main__":
    tpufit.setup()
    differences = []
    for file in sorted(Path(sys.argv[1]).glob("*.npz")):
        with np.load(file) as case:
            differences.append(difference(str(case["name"]), case["inputs"], case["outputs"]))
            print(f"{case['name']!s:55} {differences[-1]:.1e}", flush=True)
    sys.exit(not differences or not np.max(differences) <= TOLERANCE)
