import av
import numpy as np
import pytest
from support.raw_files import write_video

from tpufit import TpufitError
from tpufit.features.videos import read_clip


def frame_numbers(clip):
    return np.rint(clip[:, 16:, 16:].mean(axis=(1, 2, 3)) / 10).tolist()


@pytest.mark.parametrize("name", ["asl_gestures/again.mkv", "bottle-detection.mp4"])
def test_seeking_finds_the_frames_that_decoding_everything_does(real_data, name):
    path = real_data / "videos" / name
    with av.open(str(path)) as container:
        count = sum(packet.size > 0 for packet in container.demux(video=0))
    wanted = np.linspace(0, count - 1, 7).round()
    with av.open(str(path)) as container:
        frames = enumerate(container.decode(video=0))
        expected = [frame.to_ndarray(format="rgb24") for n, frame in frames if n in wanted]
    assert np.array_equal(read_clip(path, 7), expected)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.webm", "libvpx-vp9"),
        ("a.h264", "libx264"),
    ],
)
def test_frames_run_evenly_from_first_to_last(tmp_path, name, codec):
    path = write_video(tmp_path / name, 21, codec)
    assert frame_numbers(read_clip(path, 5)) == [0, 5, 10, 15, 20]


def test_a_short_clip_repeats_frames(tmp_path):
    clip = read_clip(write_video(tmp_path / "a.mp4", 2), 4, (24, 20))
    assert clip.shape == (4, 24, 20, 3)
    assert frame_numbers(clip) == [0, 0, 1, 1]


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_rotation_is_applied(tmp_path, rotation):
    plain = read_clip(write_video(tmp_path / "plain.mp4", 3), 2)
    turned = read_clip(write_video(tmp_path / "turned.mp4", 3, rotation=rotation), 2)
    assert np.array_equal(turned, np.rot90(plain, rotation // 90, axes=(1, 2)))


@pytest.mark.parametrize("name", ["asl_gestures/bird.mkv", "bottle-detection.mp4"])
def test_half_a_download_is_refused(real_data, tmp_path, name):
    content = (real_data / "videos" / name).read_bytes()
    path = tmp_path / f"half{name[-4:]}"
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(TpufitError, match=r"half\.m.*: ") as caught:
        read_clip(path, 4)
    assert caught.value.code == "bad-file"


def test_tags_need_not_be_utf8(tmp_path):
    path = write_video(tmp_path / "a.mp4", 3)
    expected, content = read_clip(path, 2), path.read_bytes()
    assert b"VideoHandler" in content
    path.write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert np.array_equal(read_clip(path, 2), expected)
