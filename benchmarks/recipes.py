"""Score a recipe on real data: on examples that neither trained it nor chose its epoch.

    python benchmarks/recipes.py flowers DATA [--work FOLDER]

DATA holds flowers/, vesselmnist3d/, banking77/, squad/ and videos/. With --work, the packs and
the run are kept, and the same command resumes.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import offline  # noqa: F401
from sklearn.metrics import roc_auc_score

import tpufit
from tpufit.recipes import recipe_for


def packed(source, out, **options):
    return tpufit.Dataset(out) if out.exists() else tpufit.pack(source, out, **options)


def labels_of(dataset):
    return dataset.read(np.arange(len(dataset)), ["y"])["y"].ravel()


def accuracy(run, dataset):
    return float(np.mean(run.predict(dataset).argmax(-1) == labels_of(dataset)))


def flowers_from_scratch(data, work):
    tpufit.setup(simulate=8)
    seen, unseen = packed(data / "flowers", work / "packed", size="64x64").split(0.2, seed=1)
    return accuracy(tpufit.fit(recipe_for(seen, epochs=10), work / "run"), unseen), 0.55


def flowers(data, work):
    """Over five folds, as the score of any one split moves by several points with its photos.

    It is the last epoch's, so that the held-out photos have chosen nothing.
    """
    dataset, scores = packed(data / "flowers", work / "packed", size="160x160"), []
    for fold in range(5):
        job = recipe_for(dataset, backbone="hf://timm/resnet18.a1_in1k", epochs=3, fold=fold)
        scores.append(tpufit.fit(job, work / f"fold-{fold}").history["val_accuracy"][-1])
    print("folds:", ", ".join(f"{score:.4f}" for score in scores))
    return float(np.mean(scores)), 0.85


def vessels(data, work):
    dataset = packed(data / "vesselmnist3d" / "vesselmnist3d.npz", work / "packed")
    run, test = tpufit.fit(recipe_for(dataset), work / "run"), dataset.splits["test"]
    return roc_auc_score(labels_of(test), run.predict(test)[:, 1]), 0.85


def banking(data, work):
    train, test = (
        packed(data / "banking77" / f"{part}.csv", work / part, length=32)
        for part in ("train", "test")
    )
    assert train.classes == test.classes
    return accuracy(tpufit.fit(recipe_for(train, epochs=2), work / "run"), test), 0.90


def questions(data, work):
    """MiniLM has never answered questions. Every fifth article of XQuAD is left out."""
    from tpufit.features.questions.answers import answer_file

    articles = json.loads((data / "squad" / "xquad.en.json").read_bytes())["data"]
    seen, unseen = work / "seen.json", work / "unseen.json"
    seen.write_text(json.dumps({"data": [a for n, a in enumerate(articles) if n % 5]}))
    unseen.write_text(json.dumps({"data": articles[::5]}))
    dataset = packed(seen, work / "packed", length=192)
    job = recipe_for(dataset, epochs=1, batch_size=8, learning_rate=1.5e-4)

    def f1(predict):
        scores = answer_file(
            dataset.features, unseen, lambda x: {"outputs": predict(x["x"])}
        ).scores
        print(scores, file=sys.stderr)
        return scores["f1"] / 100

    context = tpufit.BuildContext(input_spec=dataset.columns["x"], classes=None, pretrained=True)
    untrained = job.model(context)
    before = f1(untrained.predict_on_batch)
    return f1(tpufit.fit(job, work / "run").predict), before + 0.10


def video(data, work):
    """Clips from the first two thirds of each video train; those from the last third test."""
    if not (work / "clips").exists():
        for source in sorted((data / "videos").glob("*.mp4")):
            cut_clips(source, work / "clips")
    train, test = (
        packed(work / "clips" / part, work / part, size="64x64", frames=4)
        for part in ("train", "test")
    )
    run = tpufit.fit(recipe_for(train, epochs=15), work / "run")
    return roc_auc_score(labels_of(test), run.predict(test)[:, 1]), 0.90


def cut_clips(source, out, frames=8, side=96, patch=16):
    """In a random half of the clips, half of the frames have a small patch in negative."""
    import av

    with av.open(source) as container:
        pixels = np.stack(
            [
                f.to_ndarray(width=side, height=side, format="rgb24")
                for f in container.decode(video=0)
            ]
        )
    rng, starts = np.random.default_rng(len(pixels)), range(0, len(pixels) - frames, frames)
    for start in starts:
        clip, is_planted = pixels[start : start + frames].copy(), rng.random() < 0.5
        if is_planted:
            first, (top, left) = rng.integers(frames // 2 + 1), rng.integers(side - patch, size=2)
            clip[first : first + frames // 2, top : top + patch, left : left + patch] ^= 255
        part = "train" if start < len(pixels) * 2 / 3 else "test"
        path = out / part / ("planted" if is_planted else "clean") / f"{source.stem}-{start}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(path, "w") as container:
            stream = container.add_stream("h264", rate=8, width=side, height=side)
            for frame in clip:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())


CASES = {f.__name__: f for f in (flowers_from_scratch, flowers, vessels, banking, questions, video)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        score, target = CASES[arguments.case](arguments.data, work)
    print(f"{arguments.case}: {score:.4f}, target {target:.4f}, {time.process_time():.0f} CPU s")
    sys.exit(not score >= target)
