"""Clips: each frame goes through a 2D backbone, and the frames are pooled to one prediction."""

from typing import Unpack

import keras

import tpufit
from tpufit.augment import RandomFlip
from tpufit.recipes.baseline import Training, baseline_job
from tpufit.recipes.networks.backbones import find_backbone
from tpufit.recipes.networks.frames import pooled_frames
from tpufit.recipes.scaling import at_one_size
from tpufit.recipes.tasks import task_of


def video(
    dataset: "tpufit.Dataset",
    *,
    backbone: str | None = None,
    weights: str | None = None,
    **training: Unpack[Training],
) -> "tpufit.Job":
    """Pooling ignores the order of the frames, so this learns appearance and not motion."""
    dataset = at_one_size(dataset)
    task, chosen = task_of(dataset), find_backbone(backbone, weights)

    def network(context: "tpufit.BuildContext") -> keras.Model:
        clips = keras.Input(context.input_spec.shape)
        features = pooled_frames(clips, chosen, None, context.pretrained)
        return keras.Model(clips, task.head(features, chosen.fine_tuning_rate))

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
