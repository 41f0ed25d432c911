"""Photos through a 2D backbone, for classes, tags or numbers."""

from typing import Any, Unpack

import keras

import tpufit
from tpufit.augment import Compose, RandomFlip, RandomResizedCrop
from tpufit.recipes.baseline import Training, baseline_job
from tpufit.recipes.networks.backbones import find_backbone
from tpufit.recipes.scaling import as_rgb, at_one_size, pixel_scale, with_channels
from tpufit.recipes.tasks import task_of


def photos(
    dataset: "tpufit.Dataset",
    *,
    backbone: str | None = None,
    weights: str | None = None,
    **training: Unpack[Training],
) -> "tpufit.Job":
    """Without a `backbone`, a small network trains from scratch and nothing is downloaded."""
    dataset = at_one_size(dataset)
    height, width, channels = (*dataset.columns["x"].shape, 1)[:3]
    task, chosen = task_of(dataset), find_backbone(backbone, weights)
    scale = pixel_scale(dataset, channels)

    def network(context: "tpufit.BuildContext") -> keras.Model:
        images = keras.Input(context.input_spec.shape)
        pixels = as_rgb(with_channels(images, axes=2), scale)
        features = chosen.build((height, width), context.pretrained)(pixels)
        return keras.Model(images, task.head(features, chosen.fine_tuning_rate))

    augment: Any = None
    # Smaller or grey arrays are often digits or spectrograms, which a mirror would falsify.
    if min(height, width) >= 32 and channels == 3:
        augment = RandomFlip()
        # A crop would falsify a count or a size.
        if task.kind != "regression":
            augment = Compose(RandomResizedCrop((height, width), scale=(0.6, 1.0)), augment)
    rate = chosen.learning_rate
    return baseline_job(
        network, task, dataset, training, epochs=10, learning_rate=rate, augment=augment
    )
