"""A 3D network shaped for the TPU.

The TPU pads the channels of a convolution to 128, so a one-channel volume at full resolution
takes many times its own size. Here small cubes of voxels are first moved into the channels, and
every convolution runs on a grid of at most 32 a side. No voxel is dropped.
"""

import math
from typing import Any

from keras import layers

_LARGEST_GRID = 32


def voxel_features(volume: Any) -> Any:
    """One vector for each standardised volume of `[batch, depth, height, width, channels]`."""
    x = _cubes_to_channels(volume)
    is_large = max(x.shape[1:4]) > _LARGEST_GRID // 2
    x = layers.ReLU()(_convolve(x, 64 if is_large else 32))
    while max(x.shape[1:4]) > 4:
        # Pooled, because a CPU is very slow at the gradient of a strided 3D convolution.
        x = layers.MaxPooling3D([2 if side > 4 else 1 for side in x.shape[1:4]], padding="same")(x)
        x = layers.ReLU()(_convolve(x, min(2 * x.shape[-1], 256)))
        if is_large:
            x = layers.ReLU()(layers.Add()([x, _convolve(x, x.shape[-1])]))
    # The maximum keeps a small finding that the mean would dilute.
    return layers.Concatenate()(
        [layers.GlobalAveragePooling3D()(x), layers.GlobalMaxPooling3D()(x)]
    )


def _cubes_to_channels(volume: Any) -> Any:
    *sides, channels = volume.shape[1:]
    cube = [max(2, math.ceil(side / _LARGEST_GRID)) if side >= 16 else 1 for side in sides]
    missing = [-side % edge for side, edge in zip(sides, cube, strict=True)]
    if any(missing):
        volume = layers.ZeroPadding3D([(0, count) for count in missing])(volume)
    grid = [side // edge for side, edge in zip(volume.shape[1:4], cube, strict=True)]
    x = layers.Reshape((grid[0], cube[0], grid[1], cube[1], grid[2], cube[2] * channels))(volume)
    return layers.Reshape((*grid, math.prod(cube) * channels))(
        layers.Permute((1, 3, 5, 2, 4, 6))(x)
    )


def _convolve(x: Any, filters: int) -> Any:
    x = layers.Conv3D(filters, 3, padding="same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.8)(x)
