"""A 2D backbone over the frames of a clip or the slices of a volume."""

from typing import Any

import numpy as np
from keras import layers, ops

from tpufit.recipes.networks.backbones import Backbone
from tpufit.recipes.scaling import as_rgb

MOST_FRAMES = 32


def pooled_frames(
    frames: Any, backbone: Backbone, scale: dict[str, list[float]] | None, pretrained: bool
) -> Any:
    """One vector for each example of `[batch, frames, height, width, channels]`.

    The mean finds what all the frames show, and the maximum what only a few of them do.
    """
    if frames.shape[1] > MOST_FRAMES:
        middles = (np.arange(MOST_FRAMES) + 0.5) * frames.shape[1] / MOST_FRAMES
        frames = ops.take(frames, middles.astype(int).tolist(), axis=1)
    count, height, width, channels = frames.shape[1:]
    # The frames join the batch, whereas TimeDistributed would compile the backbone once a frame.
    images = as_rgb(ops.reshape(frames, (-1, height, width, channels)), scale)
    vectors = backbone.build((height, width), pretrained)(images)
    vectors = ops.reshape(vectors, (-1, count, vectors.shape[-1]))
    pools = (layers.GlobalAveragePooling1D(), layers.GlobalMaxPooling1D())
    return layers.Concatenate()([pool(vectors) for pool in pools])
