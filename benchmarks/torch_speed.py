"""A training step of a translated PyTorch model, against tpufit's own port and eager PyTorch.

    python benchmarks/torch_speed.py [resnet|bert]
    JAX_PLATFORMS=cuda python benchmarks/torch_speed.py [resnet|bert] [compiled]

Each trains with AdamW and clipped gradients on one device: in float32 on a CPU, and larger models
in mixed bfloat16 on a GPU. They take turns, and the median of the rounds' ratios is reported. The
port is the recipes' network. On a CPU, its ResNet also runs with XLA's own convolutions in place
of those that tpufit chooses. `compiled` adds `torch.compile`, which takes minutes to start.
"""

import offline  # noqa: F401

# isort: split
import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import tpufit

machine = tpufit.setup()
import keras  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from tpufit.program.plan import Plan  # noqa: E402
from tpufit.program.program import Program  # noqa: E402
from tpufit.program.workload import Workload  # noqa: E402
from tpufit.recipes.networks.bert import Encoder, TokenMean  # noqa: E402
from tpufit.recipes.networks.convnets import resnet  # noqa: E402
from tpufit.recipes.networks.hub import Checkpoint  # noqa: E402
from tpufit.runtime.cpu_kernels import stock_kernels  # noqa: E402

ON_GPU = machine.platform == "gpu"
CLASSES, ROUNDS = 5, 9
ROWS, STEPS_A_TURN = (128, 10) if ON_GPU else (32, 1)
RNG = np.random.default_rng(0)
LABELS = RNG.integers(CLASSES, size=ROWS, dtype="int32")


class MeanPooled(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.encoder = transformers.BertModel(config, add_pooling_layer=False)
        self.head = torch.nn.Linear(config.hidden_size, CLASSES)

    def forward(self, ids):
        mask = ids != 0
        vectors = self.encoder(ids, attention_mask=mask).last_hidden_state
        return self.head((vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def convnet(folder):
    """With batch statistics."""
    name, side = ("resnet50", 224) if ON_GPU else ("resnet18", 64)
    (folder / "config.json").write_text(json.dumps({"architecture": name}))
    pixels = RNG.random((ROWS, side, side, 3), "float32")

    def port():
        backbone = resnet(Checkpoint(str(folder)), (side, side), pretrained=False)
        return keras.Sequential([backbone, keras.layers.Dense(CLASSES)])

    def module():
        return timm.create_model(name, num_classes=CLASSES)

    return port, pixels, module, np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def bert(folder):
    """BERT-base on a GPU, and MiniLM's size on a CPU, with dropout."""
    small = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    sizes, length = ({}, 128) if ON_GPU else (small, 64)
    config = transformers.BertConfig(**sizes)
    config.save_pretrained(folder)
    ids = RNG.integers(1, config.vocab_size, (ROWS, length), dtype="int32")

    def port():
        tokens = keras.Input((length,), dtype="int32")
        encoder = Encoder(str(folder)).build(length, pad_id=0, separator_id=None, pretrained=False)
        pooled = TokenMean(0)(encoder(tokens), tokens)
        return keras.Model(tokens, keras.layers.Dense(CLASSES)(pooled))

    return port, ids, lambda: MeanPooled(config), ids


def tpufit_step(build, x, kernels=contextlib.nullcontext):
    workload = Workload.of(tpufit.Job(model=build, data=(x, LABELS), batch_size=ROWS))
    model = workload.build(build, machine.precision, pretrained=True)
    program = Program(model, workload, jax.devices(), Plan())
    batch = program.placement.put_batch({"x": x, "y": LABELS})
    state, health, done = program.read_state(), program.health_at(0), 0

    def turn():
        nonlocal state, health, done
        for _ in range(STEPS_A_TURN):
            state, done = model.scheduled(state, done, 0, {}), done + 1
            (state, health), _ = program.train((state, health), batch, ROWS)
        jax.block_until_ready(state)

    with kernels():
        turn()
    return turn


def torch_step(net, x, wrap=lambda net: net):
    device = "cuda" if ON_GPU else "cpu"
    net, inputs, labels = net.to(device), torch.tensor(x).to(device), torch.tensor(LABELS).long()
    if inputs.ndim == 4:
        net, inputs = (each.to(memory_format=torch.channels_last) for each in (net, inputs))
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=True)
    forward, labels = wrap(net), labels.to(device)
    torch.backends.cudnn.benchmark = True

    def turn():
        for _ in range(STEPS_A_TURN):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=machine.precision != "float32"):
                loss = torch.nn.functional.cross_entropy(forward(inputs), labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
        if ON_GPU:
            torch.cuda.synchronize()

    return turn


def contenders(port, x, module, torch_x):
    def ported():
        model = port()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(1e-4, global_clipnorm=1.0), loss)
        return model

    def translated():
        net = module()
        optimizer, loss = torch.optim.AdamW(net.parameters(), 1e-4), torch.nn.CrossEntropyLoss()
        return tpufit.from_torch(net, loss=loss, optimizer=optimizer, clip_norm=1.0)

    steps = {"port": tpufit_step(ported, x), "eager PyTorch": torch_step(module(), torch_x)}
    steps["translated"] = tpufit_step(translated, torch_x)
    if "compiled" in sys.argv:
        steps["torch.compile"] = torch_step(module(), torch_x, torch.compile)
    if x.ndim == 4 and not ON_GPU:
        steps["port, XLA's convolutions"] = tpufit_step(ported, x, stock_kernels)
    return steps


def compare(name, steps):
    seconds = {contender: [] for contender in steps}
    for _ in range(1 + ROUNDS):
        for contender, step in steps.items():
            started = time.perf_counter()
            step()
            seconds[contender].append((time.perf_counter() - started) / STEPS_A_TURN)
    print(name)
    for contender, own in seconds.items():
        speeds = [
            f"{np.median(np.divide(seconds[peer][1:], own[1:])):.2f} x {peer}"
            for peer in ("port", "eager PyTorch", "torch.compile")
            if peer in seconds
        ]
        print(f"  {contender:24} {statistics.median(own[1:]):.4f} s   {'   '.join(speeds)}")


if __name__ == "__main__":
    cases = {"resnet": convnet, "bert": bert}
    for name in [name for name in cases if name in sys.argv] or cases:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, contenders(*cases[name](Path(folder))))
