"""Volumes through a 3D network or, for MRI, slice by slice through a 2D backbone."""

from typing import Unpack

import keras
from keras import layers

import tpufit
from tpufit.augment import RandomFlip
from tpufit.recipes.baseline import Training, baseline_job
from tpufit.recipes.networks.backbones import find_backbone
from tpufit.recipes.networks.frames import pooled_frames
from tpufit.recipes.networks.voxels import voxel_features
from tpufit.recipes.scaling import (
    pixel_scale,
    require_one_shape,
    sample_values,
    standard_scale,
    with_channels,
)
from tpufit.recipes.tasks import task_of


def volumes(
    dataset: "tpufit.Dataset",
    *,
    backbone: str | None = None,
    weights: str | None = None,
    **training: Unpack[Training],
) -> "tpufit.Job":
    """The 3D network trains from scratch. Naming a `backbone` switches to slices."""
    require_one_shape(dataset)
    if backbone is not None:
        return slices(dataset, backbone=backbone, weights=weights, **training)
    find_backbone(None, weights)  # Refuses weights that nothing here would load.
    task = task_of(dataset)
    scale = standard_scale(sample_values(dataset, _channels(dataset)))

    def network(context: "tpufit.BuildContext") -> keras.Model:
        volume = keras.Input(context.input_spec.shape)
        # In float32, since bfloat16 keeps only 8 of a scan's 16 bits until it is centred.
        standardised = layers.Rescaling(**scale, dtype="float32")(with_channels(volume, axes=3))
        return keras.Model(volume, task.head(voxel_features(standardised)))

    return baseline_job(
        network,
        task,
        dataset,
        training,
        epochs=20,
        learning_rate=2e-3,
        largest_batch=64,
        augment=RandomFlip("horizontal", "vertical", "depth"),
    )


def slices(
    dataset: "tpufit.Dataset",
    *,
    backbone: str,
    weights: str | None = None,
    **training: Unpack[Training],
) -> "tpufit.Job":
    """Up to 32 evenly spaced slices along the depth, pooled to one prediction."""
    task, chosen = task_of(dataset), find_backbone(backbone, weights)
    scale = pixel_scale(dataset, _channels(dataset))

    def network(context: "tpufit.BuildContext") -> keras.Model:
        volume = keras.Input(context.input_spec.shape)
        features = pooled_frames(with_channels(volume, axes=3), chosen, scale, context.pretrained)
        return keras.Model(volume, task.head(features, chosen.fine_tuning_rate))

    return baseline_job(
        network,
        task,
        dataset,
        training,
        epochs=10,
        learning_rate=chosen.learning_rate,
        largest_batch=32,
        augment=RandomFlip(),
    )


def _channels(dataset: "tpufit.Dataset") -> int:
    return (*dataset.columns["x"].shape, 1)[3]
