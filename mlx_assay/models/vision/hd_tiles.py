"""Phi-3-Vision's image processor: a global view, and tiles of the image at a higher resolution."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
MAX_CROPS = 256
_TAG = re.compile(r"<\|image_(\d{1,9})\|>")


@dataclass(frozen=True)
class Tiler:
    tile: int
    """The side of a tile, in pixels."""
    patch: int
    crops: int
    """The most tiles that an image is cut into."""
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, tower: Config, settings: Config) -> "Tiler":
        """From the tower's config and `preprocessor_config.json`."""
        advice = "Mend preprocessor_config.json."
        crops = settings.get("num_crops", 4)
        if type(crops) is not int or not 1 <= crops <= MAX_CROPS:
            raise InputError(f"num_crops must be a whole number from 1 to {MAX_CROPS}. {advice}")
        try:
            mean = np.full(3, settings.get("image_mean") or CLIP_MEAN, np.float32)
            deviation = np.full(3, settings.get("image_std") or CLIP_DEVIATION, np.float32)
        except (TypeError, ValueError):
            raise InputError(f"image_mean and image_std must be three numbers each. {advice}") from None
        if not (deviation > 0).all():
            raise InputError(f"image_std must be positive. {advice}")
        return cls(tower["image_size"], tower["patch_size"], crops, mean, deviation)

    def cut(self, image: Image.Image) -> tuple[np.ndarray, tuple[int, int]]:
        """`[crops + 1, 3, tile, tile]`, and the height and width that the tiles cover.

        The global view comes first, then the tiles row by row, then zeros.
        """
        canvas = np.asarray(self._canvas(image.convert("RGB")), np.float32)
        pixels = ((canvas / 255 - self.mean) / self.deviation).transpose(2, 0, 1)
        _, height, width = pixels.shape
        rows, columns = height // self.tile, width // self.tile
        views = np.zeros((self.crops + 1, 3, self.tile, self.tile), np.float32)
        views[0] = _shrink(_shrink(pixels, 2, columns), 1, rows)
        tiles = pixels.reshape(3, rows, self.tile, columns, self.tile).transpose(1, 3, 0, 2, 4)
        views[1 : 1 + rows * columns] = tiles.reshape(-1, 3, self.tile, self.tile)
        return views, (height, width)

    def tokens(self, height: int, width: int) -> int:
        """The tiles and the global view, each row of both ended by a separator, with one more between."""
        side = self.tile // self.patch // 2
        rows, columns = side * height // self.tile, side * width // self.tile
        return rows * (columns + 1) + 1 + side * (side + 1)

    def _canvas(self, image: Image.Image) -> Image.Image:
        """The long side fills as many tiles as `crops` allows, and the short side is padded with white."""
        if image.width < image.height:
            return self._canvas(image.transpose(Image.Transpose.TRANSPOSE)).transpose(
                Image.Transpose.TRANSPOSE
            )
        ratio = image.width / image.height
        columns = max(
            count for count in range(1, self.crops + 1) if count * math.ceil(count / ratio) <= self.crops
        )
        width = columns * self.tile
        height = max(int(width / ratio), 1)
        canvas = Image.new("RGB", (width, math.ceil(height / self.tile) * self.tile), "white")
        canvas.paste(
            image.resize((width, height), Image.Resampling.BILINEAR), (0, (canvas.height - height) // 2)
        )
        return canvas


def _shrink(pixels: np.ndarray, axis: int, factor: int) -> np.ndarray:
    """PyTorch's bicubic resize (a = -0.75, no antialiasing) by a whole factor. Pillow's differs in both.

    With an odd factor each sample falls on a pixel, and with an even one midway between two.
    """
    middles = np.arange(factor // 2, pixels.shape[axis], factor)
    if factor % 2:
        return pixels.take(middles, axis)
    before, left, right, after = (pixels.take(middles + step, axis, mode="clip") for step in (-2, -1, 0, 1))
    return (left + right) * np.float32(19 / 32) - (before + after) * np.float32(3 / 32)


def with_image_tags(text: str, images: int) -> str:
    """A text that does not place its images with `<|image_1|>` and so on gets them at its start."""
    tagged = {int(number) for number in _TAG.findall(text)}
    if not tagged:
        return "".join(f"<|image_{number + 1}|>\n" for number in range(images)) + text
    if tagged != set(range(1, images + 1)):
        raise InputError(
            f"The prompt's image tags are {sorted(tagged)}, and the number of images is {images}. "
            "Tag each image, from <|image_1|> on, or none."
        )
    return text


def tiled_inputs(
    tiler: Tiler, prompt: str, images: Sequence[Image.Image], encode: Callable[[str], list[int]]
) -> dict[str, np.ndarray]:
    """The k-th tag becomes as many ids of -k as its image takes, and its views come k-th.

    Each stretch of text is encoded on its own, as in training, so that BOS comes again after an image.
    """
    first, *rest = _TAG.split(prompt)
    ids, views, sizes = encode(first), [], []
    for number, text in zip(rest[::2], rest[1::2], strict=True):
        pixels, size = tiler.cut(images[int(number) - 1])
        views.append(pixels)
        sizes.append(size)
        ids += [-len(views)] * tiler.tokens(*size) + encode(text)
    seen = {"pixel_values": np.stack(views), "image_sizes": np.array(sizes)} if views else {}
    return {"input_ids": np.array([ids]), **seen}
