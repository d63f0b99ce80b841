"""Image files as cameras and editors save them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from mlx_assay.errors import InputError
from mlx_assay.models.vision.images import open_image

COLOURS = np.array([[(255, 0, 0), (0, 255, 0), (0, 0, 255)], [(255, 255, 255), (0, 0, 0), (255, 255, 0)]])
PICTURE = Image.fromarray(COLOURS.astype(np.uint8).repeat(16, 0).repeat(16, 1))


def reopened(image, path, **options):
    image.save(path, **options)
    opened = open_image(path)
    assert opened.mode == "RGB"
    return np.asarray(opened).astype(int)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGB", "a.BMP"),
        ("RGBA", "a.png"),
        ("P", "a.gif"),
        ("P", "a.png"),
        ("CMYK", "a.tif"),
        ("CMYK", "a.jpg"),
    ],
)
def test_each_colour_mode_gives_the_same_picture(tmp_path, mode, name):
    assert np.abs(reopened(PICTURE.convert(mode), tmp_path / name) - np.asarray(PICTURE)).max() <= 2


def test_grey_of_each_depth(tmp_path):
    grey = np.asarray(PICTURE.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    for image, name in [(Image.fromarray(grey), "a.png"), (deep, "b.png"), (deep, "c.tif"), (deep, "d.pgm")]:
        assert np.array_equal(reopened(image, tmp_path / name), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, Image.Transpose.ROTATE_180), (6, Image.Transpose.ROTATE_90), (8, Image.Transpose.ROTATE_270)],
)
@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_a_photo_is_turned_upright(tmp_path, orientation, stored, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = reopened(PICTURE.transpose(stored), tmp_path / name, exif=exif)
    assert np.abs(upright[8::16, 8::16] - COLOURS).max() < 20


def test_black_ink_on_a_transparent_ground_stays_visible(tmp_path):
    ink = np.zeros((1, 3, 4), np.uint8)
    ink[0, :, 3] = 0, 128, 255
    for mode in ("RGBA", "LA"):
        assert reopened(Image.fromarray(ink).convert(mode), tmp_path / "a.png")[0, :, 0].tolist() == [
            255,
            127,
            0,
        ]
    palette = Image.new("P", (1, 1))
    assert reopened(palette, tmp_path / "a.gif", transparency=0).tolist() == [[[255, 255, 255]]]


def encoded(image, kind):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def png_claiming(width, height):
    png = encoded(PICTURE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


BAD = {
    "empty": (b"", "not an image"),
    "page": (b"<html>Not found</html>", "not an image"),
    "postscript": (encoded(PICTURE, "EPS"), "not an image"),
    "cut png": (encoded(PICTURE, "PNG")[:60], "damaged image"),
    "cut jpeg": (encoded(PICTURE, "JPEG")[:-80], "damaged image"),
    "large": (png_claiming(13_000, 12_000), "150 megapixels"),
    "absurd": (png_claiming(100_000, 100_000), "150 megapixels"),
    "floats": (encoded(Image.new("F", (2, 2), 0.5), "TIFF"), "holds floats"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused(tmp_path, case):
    content, message = BAD[case]
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_image(tmp_path / "a.png")


def test_what_is_no_file_is_refused(tmp_path):
    for path, message in [
        (tmp_path / "absent.png", "No such file"),
        (tmp_path, "Is a directory"),
        ("https://example.invalid/a.png", "web address"),
    ]:
        with pytest.raises(InputError, match=message):
            open_image(path)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_any_damage_gives_a_picture_or_a_message(tmp_path, kind):
    random, whole = np.random.default_rng(0), np.frombuffer(encoded(PICTURE, kind), np.uint8)
    refused = 0
    for _ in range(60):
        damaged = whole.copy()
        damaged[random.integers(0, min(len(whole), 200), 3)] = random.integers(0, 256, 3)
        (tmp_path / "a").write_bytes(damaged[: random.choice([len(whole), len(whole) // 2])].tobytes())
        try:
            assert open_image(tmp_path / "a").mode == "RGB"
        except InputError:
            refused += 1
    assert refused
