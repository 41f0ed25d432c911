"""The slices of a DICOM series, in whatever files, to one volume."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tpufit.features.bad_files import MOST_VOXELS, bad_file, check_limit
from tpufit.features.dicom_files import Frame, read_frames
from tpufit.features.voxels import Volume

_SAME_PLACE_MM = 1e-3
_SAME_DIRECTION = 0.01
_SORT_INTO_FOLDERS = "Give each series a folder of its own."


def read_series(files: Sequence[Path], where: object) -> Volume:
    frames: list[Frame] = []
    for path in files:
        frames += read_frames(path)
        if frames:
            check_limit(where, (len(frames), frames[0].pixels.size), MOST_VOXELS, "voxels")
    if not frames:
        raise bad_file(where, "it holds no DICOM image")
    _check_one_series(frames, where)
    # Stable, so the frames of one file stay in order where nothing else tells them apart.
    frames.sort(key=lambda frame: frame.number)
    directions = _directions(frames)
    positions = None
    if all(frame.position is not None for frame in frames):
        places = np.array([frame.position for frame in frames])
        normal = np.eye(3)[np.ptp(places, axis=0).argmax()] if directions is None else directions[0]
        if np.ptp(places @ normal) > _SAME_PLACE_MM:
            frames, positions = _by_position(frames, places @ normal, where)
    middle = frames[len(frames) // 2]
    return Volume(
        np.stack([frame.pixels for frame in frames]),
        # Without positions the first axis may be time, and its direction is unknown.
        directions=None if positions is None else directions,
        positions=positions,
        header_window=middle.window,
        inverted_from=middle.inverted_from,
    )


def _check_one_series(frames: list[Frame], where: object) -> None:
    first = frames[0]
    series = {frame.series: frame.path for frame in frames}
    files = len({frame.path for frame in frames})
    # Some anonymisers give every slice a series of its own, which says nothing.
    if 1 < len(series) < files:
        one, other, *_ = series.values()
        raise bad_file(
            where,
            f"it holds {len(series)} series, such as those of {one.name} and {other.name}",
            _SORT_INTO_FOLDERS,
        )
    for frame in frames:
        if frame.pixels.shape != first.pixels.shape:
            raise bad_file(
                frame.path,
                f"its slice is {list(frame.pixels.shape[:2])}, "
                f"but that of {first.path.name} is {list(first.pixels.shape[:2])}",
                _SORT_INTO_FOLDERS,
            )
        if frame.orientation is None or first.orientation is None:
            continue
        if np.abs(frame.orientation - first.orientation).max() > _SAME_DIRECTION:
            raise bad_file(
                frame.path,
                f"its slice is not parallel to that of {first.path.name}",
                _SORT_INTO_FOLDERS,
            )


def _directions(frames: list[Frame]) -> np.ndarray | None:
    if frames[0].orientation is None:
        return None
    along_row, along_column = frames[0].orientation
    return np.array([np.cross(along_row, along_column), along_column, along_row])


def _by_position(
    frames: list[Frame], depths: np.ndarray, where: object
) -> tuple[list[Frame], np.ndarray]:
    """Sort along the normal, and drop second copies of a slice."""
    kept: list[int] = []
    for index in np.argsort(depths, kind="stable"):
        if not kept or depths[index] - depths[kept[-1]] > _SAME_PLACE_MM:
            kept.append(index)
        elif not np.array_equal(frames[index].pixels, frames[kept[-1]].pixels):
            raise bad_file(
                where,
                f"{frames[kept[-1]].path.name} and {frames[index].path.name} hold different "
                "slices at one position, as several echoes or time points do",
                "Give each volume a folder of its own.",
            )
    return [frames[index] for index in kept], depths[kept]
