"""Open an image file as the picture that a viewer shows."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError

MAX_PIXELS = 150_000_000
# Pillow reads more, but it hands some of them, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

MAX_RATIO = 200


def open_image(path: str | Path) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. An animation gives its first frame."""
    too_large = InputError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.")
    if str(path).lower().startswith(("http:/", "https:/")):
        raise InputError(f"{path} is a web address. Download the image, and give its file.")
    try:
        # Pillow warns of sizes below our limit, and of odd metadata that does not touch the pixels.
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(user_path(path), formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.mode == "F":
                raise InputError(f"{path} holds floats, whose range is unknown. Save it as PNG or JPEG.")
            return _rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is not an image in a known format ({', '.join(_FORMATS)}). Save it as PNG or JPEG."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {reason}.") from error
        raise InputError(f"{path} is a damaged image ({error}). Save or download it again.") from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper


def default_picture() -> Image.Image:
    """A red circle, a blue square and a green triangle on a faint gradient.

    It is wide, so that a model that cuts tiles gets several in a row, which shows a wrong order, and yet few
    in all. The gradient makes every patch differ.
    """
    width, height = 896, 224
    across, down = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    ground = 255 - 30 * np.stack([across, down, 1 - across], axis=-1)
    picture = Image.fromarray(ground.astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    draw.ellipse((70, 32, 230, 192), fill=(220, 30, 30))
    draw.rectangle((378, 42, 518, 182), fill=(30, 60, 210))
    draw.polygon([(746, 30), (656, 192), (836, 192)], fill=(30, 160, 60))
    return picture


def image_settings(checkpoint: Checkpoint) -> Config:
    """transformers 5 nests them in `processor_config.json`. Earlier versions give them a file."""
    nested = checkpoint.json("processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else checkpoint.json("preprocessor_config.json")


def within_ratio(images: Sequence[Image.Image]) -> list[Image.Image]:
    """transformers' processors scale up the short side first, which for a thin strip takes gigabytes."""
    for image in images:
        if max(image.size) > MAX_RATIO * min(image.size):
            raise InputError(
                f"An image of {image.width} × {image.height} is past this model's limit of {MAX_RATIO} to 1. "
                "Crop or pad it."
            )
    return list(images)
