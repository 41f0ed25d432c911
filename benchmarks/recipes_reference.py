"""Record what timm and transformers compute, for recipes_parity.py and recipes.py to compare with.

    pip install torch torchvision timm "transformers<5"     # in an environment of its own
    python benchmarks/recipes_reference.py OUT [--xquad xquad.en.json]

transformers 5 no longer has the question-answering pipeline.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-cased-distilled-squad",
    "google-bert/bert-base-uncased",
)
RESNETS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")
VIT = "google/vit-base-patch16-224"
READER = "distilbert/distilbert-base-cased-distilled-squad"


def save(out, name, inputs, outputs):
    file = out / f"{name.replace('/', '--')}.npz"
    np.savez(file, name=name, inputs=inputs, outputs=outputs.numpy())


def record_encoders(out):
    """Pairs of different lengths, so that segments and padding both matter."""
    firsts = ["Where is the kettle?", "My card was declined twice at a café in Zürich."]
    seconds = ["It stands on the shelf above the stove, next to a tin of green tea.", "Why?"]
    for name in ENCODERS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        batch = tokenizer(firsts, seconds, padding="max_length", max_length=32, return_tensors="pt")
        model = transformers.AutoModel.from_pretrained(name).eval()
        save(out, name, batch["input_ids"].numpy(), model(**batch).last_hidden_state)


def record_backbones(out):
    import timm

    def photos(size):
        return np.stack([Image.fromarray(p).resize(size) for p in load_sample_images().images])

    def normalised(pixels, mean, std):
        return torch.tensor((pixels / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)

    for name in RESNETS:
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        pixels, settings = photos((171, 160)), model.pretrained_cfg
        save(out, name, pixels, model(normalised(pixels, settings["mean"], settings["std"])))
    model = transformers.ViTModel.from_pretrained(VIT, add_pooling_layer=False).eval()
    for label, size in ((VIT, (224, 224)), (f"{VIT}@160x192", (192, 160))):
        pixels = photos(size)
        states = model(normalised(pixels, 0.5, 0.5), interpolate_pos_encoding=True)
        save(out, label, pixels, states.last_hidden_state[:, 0])


def record_answers(out, squad_file):
    from transformers.data.metrics.squad_metrics import compute_exact, compute_f1

    reader = transformers.pipeline("question-answering", READER, device="cpu")
    answers, exact, f1 = {}, [], []
    for article in json.loads(squad_file.read_bytes())["data"]:
        for paragraph in article["paragraphs"]:
            for entry in paragraph["qas"]:
                answer = answers[entry["id"]] = reader(
                    question=entry["question"], context=paragraph["context"], max_answer_len=30
                )["answer"]
                exact.append(max(compute_exact(a["text"], answer) for a in entry["answers"]))
                f1.append(max(compute_f1(a["text"], answer) for a in entry["answers"]))
    scores = {"exact_match": 100 * np.mean(exact), "f1": 100 * np.mean(f1)}
    print(f"transformers {transformers.__version__}: {scores}")
    (out / "xquad.json").write_text(json.dumps(scores | {"answers": answers}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--xquad", type=Path, help="Also answer this SQuAD-format file.")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        record_encoders(arguments.out)
        record_backbones(arguments.out)
        if arguments.xquad:
            record_answers(arguments.out, arguments.xquad)
