"""LLaVA-NeXT: mlx-vlm neither stitches nor unpads the tiles, so we lay out the image tokens ourselves."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import (
    Fixes,
)


def embed_images(model: nn.Module, config: Config, ids: mx.array, pixels: mx.array, **rest: Any) -> mx.array:
    """Ids `[batch, tokens]` and pixels `[images, views, 3, tile, tile]` to `[batch, tokens, hidden]`."""
    from transformers.image_processing_utils import select_best_resolution

    grids, sizes = config["image_grid_pinpoints"], rest["image_sizes"]
    tile, parts = pixels.shape[-1], []
    for views, size in zip(pixels, sizes.tolist(), strict=True):
        rows, columns = (side // tile for side in select_best_resolution(size, grids))
        *_, states = model.vision_tower(
            views[: 1 + rows * columns].moveaxis(1, -1), output_hidden_states=True
        )
        skipped = int(model.vision_feature_select_strategy == "default")
        features = model.multi_modal_projector(states[model.vision_feature_layer][:, skipped:])
        side = tile // model.config.vision_config.patch_size
        grid = features[1:].reshape(rows, columns, side, side, -1).swapaxes(1, 2)
        grid = _unpadded(grid.reshape(rows * side, columns * side, -1), size)
        ends = mx.broadcast_to(model.image_newline, (len(grid), 1, grid.shape[-1]))
        parts += [features[0], mx.concatenate([grid, ends], axis=1).flatten(0, 1)]
    seen, embeddings = mx.concatenate(parts), model.language_model.model.embed_tokens(ids)
    rows, places = np.nonzero(np.array(ids) == model.config.image_token_index)
    if len(places) != len(seen):
        raise InputError(f"The images take {len(seen)} tokens, and the ids have {len(places)} for them.")
    embeddings[mx.array(rows), mx.array(places)] = seen.astype(embeddings.dtype)
    return embeddings


def _unpadded(grid: mx.array, size: Sequence[int]) -> mx.array:
    """`[rows, columns, hidden]` without the bars that gave an image of this height and width its shape."""
    (height, width), (rows, columns, _) = size, grid.shape
    if width * rows > columns * height:
        bar = (rows - height * columns // width) // 2
        return grid[bar : rows - bar]
    bar = (columns - width * rows // height) // 2
    return grid[:, bar : columns - bar]


def deviations(config: Config) -> Iterator[Deviation]:
    words = "lays out this model's image tokens differently from PyTorch"
    yield Deviation("image-tiles", "mlx-vlm", words)


FIXES = Fixes(embed_images=embed_images, deviations=deviations)
