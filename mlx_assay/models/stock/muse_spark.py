"""Muse Spark: mlx-vlm's model takes whole pictures, and transformers' takes their patches."""

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.inputs import Inputs
from mlx_assay.models.fixes import Fixes


def stock_inputs(config: Config, inputs: Inputs) -> Inputs:
    """From `[patches, frames * 3 * patch * patch]`, where a picture's frames are copies of one another."""
    side, grids = config["vision_config"]["patch_size"], inputs["image_grid_thw"]
    each = np.split(inputs["pixel_values"], np.cumsum(grids.prod(1))[:-1])
    pictures = []
    for patches, (_, rows, columns) in zip(each, grids, strict=True):
        frame = patches.reshape(rows, columns, -1, 3, side, side)[:, :, 0]
        pictures.append(frame.transpose(2, 0, 3, 1, 4).reshape(3, rows * side, columns * side))
    return {"input_ids": inputs["input_ids"], "pixel_values": pictures}


FIXES = Fixes(
    stock_inputs=stock_inputs,
    unverifiable="mlx-vlm runs it only on Metal, and rounds its activations to bfloat16 in any dtype",
)
