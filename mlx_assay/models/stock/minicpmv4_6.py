"""MiniCPM-V 4.6: mlx-vlm's model takes a picture's slices apart, each with the bounds of its tokens."""

from collections.abc import Iterator

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.inputs import Inputs
from mlx_assay.models.family import SMALL_ERROR, Deviation
from mlx_assay.models.fixes import Fixes


def stock_inputs(config: Config, inputs: Inputs) -> Inputs:
    """transformers puts every slice's patches in one strip, `[1, 3, patch, patches * patch]`."""
    ids, [strip], sizes = inputs["input_ids"], inputs["pixel_values"], inputs["target_sizes"]
    ends = np.cumsum(sizes.prod(1)) * strip.shape[1]
    is_image = np.pad(ids[0] == config["image_token_id"], 1)
    bounds = np.flatnonzero(is_image[1:] != is_image[:-1]).reshape(1, -1, 2)
    slices = np.split(strip, ends[:-1], axis=-1)
    return {"input_ids": ids, "pixel_values": [slices], "tgt_sizes": sizes[None], "image_bound": bounds}


def deviations(config: Config) -> Iterator[Deviation]:
    yield Deviation("gelu-form", "mlx-vlm", "runs GELU's tanh form in the projector", tolerance=SMALL_ERROR)
    words = "keeps linear attention's decay above 1e-6, except on Metal"
    yield Deviation("decay-floor", "mlx-vlm", words, tolerance=SMALL_ERROR)


FIXES = Fixes(stock_inputs=stock_inputs, deviations=deviations, needs_image_file=True)
