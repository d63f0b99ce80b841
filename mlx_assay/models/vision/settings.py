"""What a checkpoint says about its inputs, and what processors can take."""

from collections.abc import Sequence

from PIL import Image

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.errors import InputError

MAX_RATIO = 200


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
