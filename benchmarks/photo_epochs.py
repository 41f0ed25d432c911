"""Photos a second from JPEG to updated weights: `fit` against a tuned PyTorch loop, on a GPU.

    JAX_PLATFORMS=cuda python benchmarks/photo_epochs.py DATA [TIMM_NAME]

Both crop and mirror the flowers to 224² and train the same timm model with AdamW. The loop has a
worker for each core, TurboJPEG, pinned bytes, channels last and autocast. They take turns, an
epoch each. On a CPU the epochs are tiny, and only show that the script runs.
"""

import offline  # noqa: F401

# isort: split
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import loader_contenders
import loader_workloads
import numpy as np
import timm
import torch

import tpufit
from tpufit.augment import Compose, RandomFlip, RandomResizedCrop

DEVICE = "cpu" if os.environ["JAX_PLATFORMS"] == "cpu" else "cuda"
ROWS, STEPS, ROUNDS = (256, 60, 4) if DEVICE == "cuda" else (2, 2, 1)
CLASSES, WORKERS = 5, loader_contenders.CORES
CROP = Compose(RandomResizedCrop(loader_workloads.SIDE), RandomFlip())


class Photos(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.body = timm.create_model(name, num_classes=CLASSES)

    def forward(self, x):
        return self.body(x.permute(0, 3, 1, 2) / 255)


def torch_epochs(name, folder):
    """Yields the seconds of each epoch. The workers are forked before JAX starts its threads."""
    crops = loader_contenders.Crops("jpeg", folder)
    sampler = torch.utils.data.RandomSampler(crops, num_samples=10**7)
    options = {"num_workers": WORKERS, "pin_memory": DEVICE == "cuda"}
    batches = iter(torch.utils.data.DataLoader(crops, ROWS, sampler=sampler, **options))
    net = Photos(name).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    labels = torch.arange(ROWS, device=DEVICE) % CLASSES
    torch.backends.cudnn.benchmark = True
    while True:
        # What the workers loaded during tpufit's turn is not theirs to count.
        for _ in range(2 * WORKERS):
            next(batches)
        started = time.perf_counter()
        for x in itertools.islice(batches, STEPS):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                outputs = net(x.to(DEVICE, non_blocking=True))
                loss = torch.nn.functional.cross_entropy(outputs, labels)
            loss.backward()
            optimizer.step()
        loss.item()
        yield time.perf_counter() - started


def loader_rate(dataset):
    batches = dataset.batches(ROWS, seed=0, augment=CROP)
    for _ in range(10):
        next(batches)
    started = time.perf_counter()
    for _ in range(3 * STEPS):
        next(batches)
    return 3 * STEPS * ROWS / (time.perf_counter() - started)


def compare(data, name, folder):
    loader_workloads.prepare("jpeg", folder / "peer", data)
    dataset = tpufit.pack(Path(data, "flowers"), folder / "packed")
    next(peer := torch_epochs(name, folder / "peer"))
    tpufit.setup()
    import keras

    ours, theirs = [], []

    class TakeTurns(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.started = time.perf_counter()

        def on_epoch_end(self, epoch, logs=None):
            if epoch:  # The first compiles and decodes.
                ours.append(time.perf_counter() - self.started)
                theirs.append(next(peer))

    def build():
        net = Photos(name)
        optimizer = torch.optim.AdamW(net.parameters())
        return tpufit.from_torch(net, loss=torch.nn.CrossEntropyLoss(), optimizer=optimizer)

    sizes = {"batch_size": ROWS, "steps_per_epoch": STEPS, "epochs": 1 + ROUNDS}
    job = tpufit.Job(model=build, data=dataset, augment=CROP, callbacks=[TakeTurns()], **sizes)
    tpufit.fit(job, folder / "run", checkpoint_every=10**9)
    rates = (ROWS * STEPS / statistics.median(seconds) for seconds in (ours, theirs))
    ratios = np.divide(theirs, ours)
    print(
        "{}: tpufit {:,.0f} photos/s, PyTorch {:,.0f}: ".format(name, *rates)
        + f"{np.median(ratios):.2f} times ({ratios.min():.2f} to {ratios.max():.2f}). "
        f"tpufit's loader alone gives {loader_rate(dataset):,.0f} on {WORKERS} cores."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(sys.argv[1], (sys.argv[2:] or ["resnet18"])[0], Path(scratch))
