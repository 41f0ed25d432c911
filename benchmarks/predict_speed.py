"""`tpufit predict` on a folder of photos against loading model.keras, each from process start.

    python benchmarks/predict_speed.py PHOTOS BUNDLE [--repeats 3]

If BUNDLE does not exist, it is made first: the photo recipe at 64x64, trained for two epochs.
The Keras script is given every advantage: JPEG's reduced decoding, a thread for each core, decoding
while Keras imports, one batch shape, and a warm compile cache.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import offline  # noqa: F401

PEER = """
import csv, json, os, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import cv2, numpy as np
from PIL import Image, ImageOps

bundle, photos, out = map(Path, sys.argv[1:])
manifest = json.loads((bundle / "bundle.json").read_text())
size, files = manifest["features"]["size"], sorted(photos.rglob("*.jpg"))

def read(file):
    with Image.open(file) as image:
        image.draft(None, (2 * max(size), 2 * max(size)))
        pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA)

decoded = ThreadPoolExecutor(len(os.sched_getaffinity(0))).map(read, files)
import keras
model = keras.saving.load_model(bundle / "model.keras", compile=False)
best = model.predict(np.stack(list(decoded)), batch_size=32, verbose=0).argmax(1)
rows = [(file.stem, manifest["classes"][index]) for file, index in zip(files, best)]
with out.open("w", newline="") as file:
    csv.writer(file).writerows([("id", "label"), *rows])
"""


def make_bundle(photos, bundle, scratch):
    for command in (
        ["pack", photos, f"{scratch}/packed", "--size", "64x64"],
        ["train", f"{scratch}/packed", "--out", f"{scratch}/run", "--epochs", "2"],
        ["export", f"{scratch}/run", bundle, "--onnx"],
    ):
        subprocess.run([sys.executable, "-m", "tpufit", *command], check=True)


def timed(command, environment):
    started = time.perf_counter()
    subprocess.run([sys.executable, *command], env=environment, check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("photos")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    bundle, photos = arguments.bundle, arguments.photos
    with tempfile.TemporaryDirectory() as scratch:
        if not bundle.exists():
            make_bundle(photos, bundle, scratch)
        out = Path(scratch, "out.csv")
        ours = ["-m", "tpufit", "predict", bundle, photos, "--out", out]
        commands = {
            "Keras": ["-c", PEER, bundle, photos, out],
            "tpufit predict": ours,
            "predict.py": [bundle / "predict.py", photos, "--out", out],
            "tpufit predict --runtime jax": [*ours, "--runtime", "jax"],
        }
        cache = {
            "JAX_COMPILATION_CACHE_DIR": scratch,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        seconds, labels = {name: [] for name in commands}, {}
        for _ in range(arguments.repeats):
            for name, command in commands.items():
                environment = (
                    os.environ | {"KERAS_BACKEND": "jax"} | (cache if name == "Keras" else {})
                )
                seconds[name].append(timed(command, environment))
                with out.open(newline="") as file:
                    labels[name] = dict(list(csv.reader(file))[1:])
                out.unlink()  # tpufit would not replace the file that the peer wrote.
    for name in commands:
        same = sum(labels[name][photo] == label for photo, label in labels["Keras"].items())
        speed = min(seconds["Keras"]) / min(seconds[name])
        print(f"{name}: {min(seconds[name]):.2f} s, {speed:.1f}x, {same} labels as Keras")
    return min(seconds["Keras"]) / min(seconds["tpufit predict"]) < 2


if __name__ == "__main__":
    sys.exit(main())
