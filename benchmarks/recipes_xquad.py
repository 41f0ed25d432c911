"""A trained reader through our windows, decoding and scoring, against transformers' pipeline.

python benchmarks/recipes_xquad.py xquad.en.json REFERENCE     # from recipes_reference.py
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import offline  # noqa: F401

import tpufit
from tpufit.features.questions.answers import answer_file
from tpufit.features.questions.windows import make_spec, separator_id

READER = "distilbert/distilbert-base-cased-distilled-squad"
STEP = 64


def without_most_padding(spec):
    """Run each window at the next multiple of STEP, which halves the work on a CPU."""
    import keras

    from tpufit.recipes.networks.bert import Encoder
    from tpufit.recipes.objectives import Objective

    @functools.cache
    def model(length):
        ids, encoder = keras.Input((length,), dtype="int32"), Encoder(READER)
        vectors = encoder.build(length, pad_id=spec["pad_id"], separator_id=separator_id(spec))(ids)
        return keras.Model(
            ids, Objective("span", 0).head(vectors, weights=encoder.checkpoint.span_head())
        )

    def run(inputs):
        logits = np.zeros((len(inputs["x"]), 2, spec["length"]), np.float32)
        for row, ids in enumerate(inputs["x"]):
            length = max(2 * STEP, -(-int((ids != spec["pad_id"]).sum()) // STEP) * STEP)
            logits[row, :, :length] = model(length).predict_on_batch(ids[None, :length])[0]
        return {"outputs": logits}

    return run


if __name__ == "__main__":
    tpufit.setup()
    questions, reference = Path(sys.argv[1]), Path(sys.argv[2], "xquad.json")
    spec = make_spec(questions, tokenizer=READER)
    ours = answer_file(spec, questions, without_most_padding(spec))
    theirs = json.loads(reference.read_bytes())
    same = sum(theirs["answers"][identifier] == answer for identifier, answer in ours.rows)
    for name, scores in (("tpufit", ours.scores), ("transformers", theirs)):
        print(f"{name:13} EM {scores['exact_match']:.2f}  F1 {scores['f1']:.2f}")
    print(f"{same} of {len(ours.rows)} answers are the same")
    sys.exit(abs(ours.scores["f1"] - theirs["f1"]) > 0.5)
