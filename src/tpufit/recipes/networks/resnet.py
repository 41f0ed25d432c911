"""ResNets from timm checkpoints."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from tpufit.recipes.networks.hub import Checkpoint

# Whether the blocks are bottlenecks, and how many each stage has.
RESNETS = {
    "resnet18": (False, (2, 2, 2, 2)),
    "resnet34": (False, (3, 4, 6, 3)),
    "resnet50": (True, (3, 4, 6, 3)),
    "resnet101": (True, (3, 4, 23, 3)),
    "resnet152": (True, (3, 8, 36, 3)),
}
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
_SMALLEST_FILTER = 1e-8


def standardising(mean: Any, deviation: Any) -> layers.Rescaling:
    """The layer for pixels of 0 to 255, given their statistics on a scale of 0 to 1."""
    scale = [1 / (255 * d) for d in deviation]
    return layers.Rescaling(scale, [-m / d for m, d in zip(mean, deviation, strict=True)])


def resnet(checkpoint: Checkpoint, size: tuple[int, int], pretrained: bool) -> keras.Model:
    """A model from RGB pixels of 0 to 255 to the pooled features."""
    architecture = checkpoint.setting("architecture")
    bottleneck, depths = RESNETS[architecture]
    settings = checkpoint.config.get("pretrained_cfg", checkpoint.config)
    pixels = keras.Input((*size, 3))
    x = standardising(settings.get("mean", IMAGENET_MEAN), settings.get("std", IMAGENET_DEVIATION))(
        pixels
    )
    x = layers.ReLU()(_convolve(x, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, depth in enumerate(depths):
        for number in range(depth):
            stride = 2 if stage > 0 and number == 0 else 1
            x = _block(x, 64 << stage, stride, bottleneck, f"layer{stage + 1}.{number}")
    model = keras.Model(pixels, layers.GlobalAveragePooling2D()(x), name=architecture)
    if pretrained:
        tensors = checkpoint.tensors()

        def weights_of(name: str) -> list[np.ndarray]:
            is_convolution = isinstance(model.get_layer(name), layers.Conv2D)
            return [tensors.kernel(name)] if is_convolution else tensors.norm(name)

        tensors.fill(model, weights_of)
    return model


def level_filters(model: keras.Model, size_of: Callable[[str], float]) -> None:
    """Scale each filter to the root mean square `size_of(its layer)`, and undo that in its norm.

    The outputs stay as they are, but Adam's step becomes a chosen share of every filter. That
    matters most for those that pretraining decayed to zero: their norm has no variance to divide
    by, so one ordinary step would come out a hundred times louder than the learnt features.
    """
    for norm in model.layers:
        if not isinstance(norm, layers.BatchNormalization):
            continue
        convolution = model.get_layer(_convolution_before(norm.name))
        (kernel,) = convolution.get_weights()
        gain, bias, mean, variance = norm.get_weights()
        sizes = np.sqrt(np.mean(np.square(kernel), (0, 1, 2))).clip(_SMALLEST_FILTER)
        excess = sizes / size_of(convolution.name)
        gain = gain * np.sqrt((variance + norm.epsilon * excess**2) / (variance + norm.epsilon))
        convolution.set_weights([kernel / excess])
        norm.set_weights([gain, bias, mean / excess, variance / excess**2])


def _convolution_before(norm_name: str) -> str:
    return norm_name.replace("bn", "conv").replace("downsample.1", "downsample.0")


def _block(x: Any, width: int, stride: int, bottleneck: bool, name: str) -> Any:
    steps = [(width, 3, stride), (width, 3, 1)]
    if bottleneck:
        steps = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    change = x
    for number, step in enumerate(steps, 1):
        change = _convolve(change, *step, f"{name}.conv{number}", f"{name}.bn{number}")
        if number < len(steps):
            change = layers.ReLU()(change)
    if stride > 1 or x.shape[-1] != change.shape[-1]:
        x = _convolve(
            x, change.shape[-1], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1"
        )
    return layers.ReLU()(layers.Add()([x, change]))


def _convolve(x: Any, filters: int, kernel: int, stride: int, name: str, norm_name: str) -> Any:
    # With a stride, Keras's "same" pads more after than before, whereas PyTorch pads evenly.
    if stride > 1 and kernel > 1:
        x = layers.ZeroPadding2D(kernel // 2)(x)
    padding = "valid" if stride > 1 else "same"
    x = layers.Conv2D(filters, kernel, stride, padding, use_bias=False, name=name)(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm_name)(x)
