"""Find the 2D network that a `--backbone` names."""

import difflib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras
from keras import layers

from tpufit.errors import TpufitError
from tpufit.recipes.networks.applications import APPLICATIONS, application
from tpufit.recipes.networks.hub import Checkpoint
from tpufit.recipes.networks.resnet import RESNETS, level_filters, resnet
from tpufit.recipes.networks.vit import vit

SMALL_CNN = "small"
Size = tuple[int, int]


@dataclass(frozen=True)
class Backbone:
    """A network for images.

    Attributes:
        build: `build((height, width), pretrained)` gives a model from RGB pixels of 0 to 255 to
            one vector an image. With `pretrained` false it reads no weights.
        learning_rate: A peak rate that suits it at a batch of 32.
        is_trained: Whether it starts from learnt weights.
    """

    build: Callable[[Size, bool], keras.Model]
    learning_rate: float
    is_trained: bool

    @property
    def fine_tuning_rate(self) -> float | None:
        return self.learning_rate if self.is_trained else None


def find_backbone(name: str | None, weights: str | None = None) -> Backbone:
    """`name` is "small", a `keras.applications` name, "hf://OWNER/MODEL" or a folder.

    `weights` is "none" to start from scratch, or a file for a `keras.applications` network.
    """
    from_scratch = weights is not None and weights.lower() == "none"
    stock = {known.lower(): known for known in APPLICATIONS}.get(str(name).lower())
    if stock is not None:
        return _application(stock, None if from_scratch else weights or "imagenet")
    if weights is not None and not from_scratch:
        raise TpufitError(
            "bad-argument",
            f"weights is {weights!r}, but the backbone is {name or SMALL_CNN}.",
            "A weights file goes with a keras.applications name, as in --backbone EfficientNetB3. "
            "Pass a Hugging Face checkpoint's folder as the backbone itself.",
        )
    if name is None or name == SMALL_CNN:
        return Backbone(lambda size, _: small_cnn(size), 3e-3, is_trained=False)
    if "/" in name or Path(name).is_dir():
        return _from_checkpoint(Checkpoint(name), from_scratch)
    near = difflib.get_close_matches(name, APPLICATIONS, cutoff=0.5)
    raise TpufitError(
        "unknown-backbone",
        f"There is no backbone {name!r}." + (f" Close to it: {', '.join(near)}." if near else ""),
        "Pass a keras.applications name such as EfficientNetB3, a hub name such as "
        "hf://timm/resnet18.a1_in1k, or a checkpoint's folder.",
    )


def small_cnn(size: Size) -> keras.Model:
    """Four to six convolutions, by the size of the images. It needs no download."""
    x = pixels = keras.Input((*size, 3))
    x = layers.Rescaling(1 / 127.5, offset=-1.0)(x)
    widths = (32, 64, 128, 128, 256, 256)[: 4 + (min(size) >= 96) + (min(size) >= 192)]
    for stage, filters in enumerate(widths):
        strides = 2 if stage == 0 and min(size) >= 48 else 1
        x = layers.Conv2D(filters, 3, strides, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))
        if stage < len(widths) - 1 and min(x.shape[1:3]) > 4:
            x = layers.MaxPooling2D()(x)
    return keras.Model(pixels, layers.GlobalAveragePooling2D()(x), name="small_cnn")


def _application(name: str, weights: str | None) -> Backbone:
    if weights not in (None, "imagenet") and not Path(str(weights)).expanduser().is_file():
        raise TpufitError(
            "bad-argument",
            f"weights is {weights!r}, and there is no such file.",
            "Pass a weights file, imagenet or none.",
        )

    def build(size: Size, pretrained: bool) -> keras.Model:
        return application(name, size, weights if pretrained else None)

    if weights is None:
        return Backbone(build, 1e-3, is_trained=False)
    has_batch_norm = not name.startswith(("ConvNeXt", "VGG"))
    return Backbone(build, 3e-4 if has_batch_norm else 5e-5, is_trained=True)


def _from_checkpoint(checkpoint: Checkpoint, from_scratch: bool) -> Backbone:
    kind = checkpoint.config.get("architecture", checkpoint.config.get("model_type"))
    if kind != "vit" and kind not in RESNETS:
        raise TpufitError(
            "unknown-backbone",
            f"{checkpoint.name} is a {kind} model.",
            f"From the hub, images take timm's {', '.join(RESNETS)} and transformers' ViT. "
            "keras.applications has other families.",
        )
    network = functools.partial(vit if kind == "vit" else resnet, checkpoint)
    if from_scratch:
        return Backbone(lambda size, _: network(size, False), 5e-4, is_trained=False)
    if kind == "vit":
        return Backbone(network, 4e-5, is_trained=True)
    # The head's scale follows from the rate, and stored runs hold it.
    tag = checkpoint.config.get("pretrained_cfg", {}).get("tag") or ""
    rate = 4e-4 if tag.startswith(("a1", "a2", "a3")) else 1e-4

    def ready_to_tune(size: Size, pretrained: bool) -> keras.Model:
        model = network(size, pretrained)
        if pretrained:
            level_filters(model, lambda name: rate / _resnet_step(kind, name))
        # Stored statistics hold for any batch, also one of a few clips' near-equal frames.
        for layer in model.layers:
            layer.trainable = not isinstance(layer, layers.BatchNormalization)
        return model

    return Backbone(ready_to_tune, rate, is_trained=True)


def _resnet_step(architecture: str, layer_name: str) -> float:
    """The share of a filter that a step at the peak rate changes. Edges and textures carry over."""
    share = 0.006 if layer_name.startswith(("layer3", "layer4")) else 0.001
    # ResNet-50 learns worse at ResNet-18's share, probably because more layers change at once.
    return share if architecture == "resnet18" else share / 5
