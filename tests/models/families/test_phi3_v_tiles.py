"""Phi-3-Vision's pixels against the same steps in PyTorch and Pillow."""

import math

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from mlx_assay.errors import InputError
from mlx_assay.models.families.phi3_v import Tiler
from tests.models.vision.made import noise

TOWER = {"image_size": 336, "patch_size": 14}


def expected_views(image, crops):
    portrait = image.width < image.height
    if portrait:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    ratio, scale = image.width / image.height, crops
    while scale * math.ceil(scale / ratio) > crops:
        scale -= 1
    image = image.resize((336 * scale, int(336 * scale / ratio)), Image.Resampling.BILINEAR)
    padding = -image.height % 336
    image = ImageOps.expand(image, (0, padding // 2, 0, padding - padding // 2), "white")
    pixels = torch.tensor(np.array(image)) / 255
    pixels = (pixels - torch.tensor(OPENAI_CLIP_MEAN)) / torch.tensor(OPENAI_CLIP_STD)
    pixels = pixels.permute(2, 1, 0) if portrait else pixels.permute(2, 0, 1)
    whole = torch.nn.functional.interpolate(pixels[None], (336, 336), mode="bicubic")
    tiles = [tile for strip in pixels.split(336, 1) for tile in strip.split(336, 2)]
    blanks = [torch.zeros(3, 336, 336)] * (crops - len(tiles))
    return torch.stack([*whole, *tiles, *blanks]).numpy()


@pytest.mark.parametrize(
    ("width", "height", "crops", "grid"),
    [
        (300, 200, 1, (1, 1)),
        (700, 231, 4, (1, 3)),
        (231, 700, 4, (3, 1)),
        (640, 480, 4, (2, 2)),
        (1, 1, 4, (2, 2)),
        (3000, 7, 4, (1, 4)),
        (1001, 600, 16, (3, 5)),
        (480, 641, 16, (4, 3)),
    ],
)
def test_views_match(width, height, crops, grid):
    image, tiler = noise(width, height), Tiler.of(TOWER, {"num_crops": crops})
    views, size = tiler.cut(image)
    rows, columns = grid
    assert size == (336 * rows, 336 * columns)
    assert tiler.tokens(*size) == (rows * columns + 1) * 144 + 1 + (rows + 1) * 12
    assert np.abs(views - expected_views(image, crops)).max() < 1e-5


def test_a_strip_too_thin_to_scale_keeps_one_row():
    views, size = Tiler.of(TOWER, {}).cut(Image.new("RGB", (50_000, 1)))
    assert size == (336, 1344)
    assert (views[1, 0] < 0).sum() == 336


@pytest.mark.parametrize(
    "settings", [{"num_crops": 0}, {"num_crops": 10**9}, {"image_mean": [0, 1]}, {"image_std": [1, 0, 1]}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Tiler.of(TOWER, settings)
