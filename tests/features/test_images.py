import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from tpufit import TpufitError
from tpufit.features.images import decode_image, read_image


def encoded(image, format, **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def test_every_exif_orientation_comes_out_upright(real_data):
    for path in sorted((real_data / "awkward_images/exif_orientation").glob("*.jpg")):
        with Image.open(path) as image:
            expected = np.asarray(ImageOps.exif_transpose(image))
        assert expected.shape == (1200, 1800, 3)
        assert np.array_equal(read_image(path), expected), path
        shrunk = cv2.resize(expected, (96, 64), interpolation=cv2.INTER_AREA)
        assert np.abs(read_image(path, (64, 96)).astype(int) - shrunk).mean() < 1, path


def test_all_of_pngsuite_agrees_with_libpng(real_data):
    paths = sorted((real_data / "awkward_images/pngsuite").glob("*.png"))
    assert len(paths) == 161
    for path in paths:
        expected = cv2.imread(str(path), cv2.IMREAD_COLOR)[..., ::-1]
        assert np.abs(read_image(path).astype(int) - expected).max() <= 1, path


def test_cmyk_matches_its_rgb_twin(real_data):
    cmyk, rgb = (
        read_image(real_data / f"awkward_images/pillow/pil_sample_{name}.jpg").astype(int)
        for name in ("cmyk", "rgb")
    )
    assert np.abs(cmyk - rgb).mean() < 20 < np.abs(255 - cmyk - rgb).mean()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_orientation_is_applied_once_in_every_format(format):
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = decode_image(encoded(Image.fromarray(pixels), format, exif=exif))
    assert np.abs(upright.astype(int) - np.rot90(pixels, -1)).mean() < 3


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled_and_not_clipped(format):
    grey = np.array([[0, 256, 32768, 65535]], np.uint16)
    assert decode_image(encoded(Image.fromarray(grey), format))[0, :, 1].tolist() == [
        0,
        1,
        128,
        255,
    ]


def test_damaged_metadata_does_not_lose_the_image():
    content = encoded(Image.new("RGB", (8, 4), "red"), "PNG", exif=b"Exif\0\0nonsense")
    assert decode_image(content).tolist() == [[[255, 0, 0]] * 8] * 4


def huge_png(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    small = encoded(Image.new("RGB", (1, 1)), "PNG")
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "it is not an image"),
        (encoded(Image.effect_noise((64, 64), 50), "JPEG")[:900], "truncated"),
        (encoded(Image.fromarray(np.float32([[-3, 900]])), "TIFF"), "from -3.0 to 900.0"),
        (huge_png(17_000), "268,435,456"),
        (huge_png(100_000), "268,435,456"),
    ],
    ids=["empty", "html", "cut", "float", "large", "huge"],
)
def test_a_bad_image_is_named(tmp_path, content, problem):
    (tmp_path / "photo.jpg").write_bytes(content)
    with pytest.raises(TpufitError, match=rf"photo\.jpg: .*{problem}") as caught:
        read_image(tmp_path / "photo.jpg")
    assert caught.value.code == "bad-file"
