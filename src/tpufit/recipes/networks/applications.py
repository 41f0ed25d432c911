"""The networks of `keras.applications`, each behind the preprocessing that it was trained with."""

import inspect
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from tpufit.errors import TpufitError
from tpufit.recipes.networks.resnet import IMAGENET_DEVIATION, IMAGENET_MEAN, standardising

APPLICATIONS = tuple(
    name for name, value in vars(keras.applications).items() if inspect.isfunction(value)
)
_PREPROCESS_THEMSELVES = ("ConvNeXt", "EfficientNet", "MobileNetV3")
_TRAINED_WITH_CAFFE = ("ResNet50", "ResNet101", "ResNet152", "VGG16", "VGG19")
_CAFFE_OFFSETS = [-103.939, -116.779, -123.68]


def application(name: str, size: tuple[int, int], weights: str | None) -> keras.Model:
    """A model from RGB pixels of 0 to 255 to the pooled features.

    The layers are the same whether `weights` is "imagenet", a file or None.
    """
    try:
        network = _stock(name, size, None)
    except ValueError as error:
        raise TpufitError(
            "input-mismatch",
            f"{name} does not take images of {size[0]}x{size[1]}: {error}",
            "Pack with a larger --size, such as 224x224.",
        ) from error
    if weights == "imagenet":
        network.set_weights(_imagenet_weights(name, size))
    elif weights is not None:
        _load_file(network, name, Path(weights).expanduser())
    if name.startswith("EfficientNetB") and weights is not None:
        _fold_extra_rescaling(network, is_stock=weights == "imagenet")
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            # At the stock 0.99 and above, the statistics lag behind for all of a short run.
            layer.momentum = 0.9
    pixels = keras.Input((*size, 3))
    return keras.Model(pixels, network(_preprocess(name, pixels)), name=name)


def _stock(name: str, size: tuple[int, int], weights: str | None) -> keras.Model:
    return getattr(keras.applications, name)(
        include_top=False, weights=weights, input_shape=(*size, 3), pooling="avg"
    )


def _preprocess(name: str, pixels: Any) -> Any:
    if name.startswith(_PREPROCESS_THEMSELVES):
        return pixels
    if name in _TRAINED_WITH_CAFFE:
        return layers.Rescaling(1.0, _CAFFE_OFFSETS)(ops.flip(pixels, axis=-1))
    if name.startswith("DenseNet"):
        return standardising(IMAGENET_MEAN, IMAGENET_DEVIATION)(pixels)
    return layers.Rescaling(1 / 127.5, -1.0)(pixels)


def _imagenet_weights(name: str, size: tuple[int, int]) -> list[np.ndarray]:
    try:
        return list(_stock(name, size, "imagenet").get_weights())
    except Exception as error:  # Keras raises a bare Exception when a download fails.
        raise TpufitError(
            "download-failed",
            f"Keras could not fetch the ImageNet weights of {name}: {error}",
            "Turn the internet on, or pass the file with --weights FILE (the one with notop in its "
            "name), or train from scratch with --weights none.",
        ) from error


def _load_file(network: keras.Model, name: str, path: Path) -> None:
    try:
        network.load_weights(path)
    except (OSError, ValueError, KeyError) as error:
        raise TpufitError(
            "bad-checkpoint",
            f"{path} does not hold weights for {name}: {error!s:.300}",
            f"Pass Keras's notop file, or what {name}(include_top=False).save_weights writes.",
        ) from error


def _fold_extra_rescaling(network: keras.Model, is_stock: bool) -> None:
    """Make up for the layer that Keras adds to EfficientNet only when it downloads the weights.

    The published files hold the deviation in the place of the variance, and that layer divides
    by its root once more.
    """
    norm = next(layer for layer in network.layers if isinstance(layer, layers.Normalization))
    mean, variance, count = norm.get_weights()
    if is_stock or np.allclose(variance, IMAGENET_DEVIATION, atol=1e-3):
        norm.set_weights([mean, variance * np.array(IMAGENET_DEVIATION, "float32"), count])
    norm.finalize_state()
