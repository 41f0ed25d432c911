"""Every recipe at real size, through the TPU compiler for a v5e-8.

python benchmarks/recipes_check.py DATA [CASE ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import offline  # noqa: F401

import tpufit
from tpufit.console import format_bytes

RESNET18 = "hf://timm/resnet18.a1_in1k"
BERT = "google-bert/bert-base-uncased"


def photos(side):
    return lambda data, out: tpufit.pack(data / "flowers", out, size=side, store="pixels")


def volumes(data, out):
    with np.load(data / "vesselmnist3d" / "vesselmnist3d_64.npz") as file:
        x, y = file["val_images"][:96], file["val_labels"][:96]
    return tpufit.pack((x.repeat(2, 1).repeat(2, 2).repeat(2, 3)[..., None], y), out)


def clips(data, out):
    """There are only a few, so they are repeated to fill batches."""
    files = sorted((data / "videos" / "asl_gestures").glob("*.mkv"))
    labels = out.with_name("labels.csv")
    labels.write_text("id,label\n" + "".join(f"{f.stem},{n % 2}\n" for n, f in enumerate(files)))
    dataset = tpufit.pack(files[0].parent, out, labels=labels, size=224, frames=16)
    return dataset.subset(np.arange(96) % len(dataset))


def texts(data, out):
    return tpufit.pack(data / "banking77" / "test.csv", out, length=128)


def squad(data, out):
    return tpufit.pack(data / "squad" / "xquad.en.json", out, tokenizer=BERT)


CASES = {
    "volumes": (volumes, None, 64),
    "text": (texts, None, 128),
    "small": (photos(224), None, 128),
    "video": (clips, RESNET18, 32),
    "questions": (squad, None, 64),
    "slices": (volumes, RESNET18, 32),
    "efficientnet": (photos(300), "EfficientNetB3", 128),
    "resnet50": (photos(224), "hf://timm/resnet50.a1_in1k", 128),
    "vit": (photos(224), "hf://google/vit-base-patch16-224", 128),
}

if __name__ == "__main__":
    are_good = []
    for case in sys.argv[2:] or CASES:
        pack, backbone, batch_size = CASES[case]
        with tempfile.TemporaryDirectory() as scratch:
            dataset = pack(Path(sys.argv[1]), Path(scratch, "packed"))
            job = tpufit.recipes.recipe_for(dataset, backbone=backbone, batch_size=batch_size)
            report = tpufit.check(job, tpu="v5e-8", effort="low")
        print(report, file=sys.stderr)
        problems = [finding.code for finding in report.findings if finding.is_problem]
        peak = format_bytes(report.peak_bytes or 0)
        print(f"{case}: {report.verdict}, {peak}, warnings: {problems}", flush=True)
        is_small = case != "volumes" or (report.peak_bytes or 0) < 4 << 30
        are_good.append(report.verdict == "fits" and not problems and is_small)
    sys.exit(not all(are_good))
