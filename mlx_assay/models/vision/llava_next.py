"""LLaVA-NeXT's image tokens as transformers lays them out. mlx-vlm neither stitches nor unpads the tiles."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from transformers.image_processing_utils import select_best_resolution

from mlx_assay.errors import InputError

Size = Sequence[int]


def embed(
    model: nn.Module, grids: Sequence[Size], ids: mx.array, pixels: mx.array, sizes: mx.array
) -> mx.array:
    """`[batch, tokens]`, `[images, views, 3, tile, tile]` and `[images, 2]` to `[batch, tokens, hidden]`."""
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


def _unpadded(grid: mx.array, size: Size) -> mx.array:
    """`[rows, columns, hidden]` without the bars that gave an image of this height and width its shape."""
    (height, width), (rows, columns, _) = size, grid.shape
    if width * rows > columns * height:
        bar = (rows - height * columns // width) // 2
        return grid[bar : rows - bar]
    bar = (columns - width * rows // height) // 2
    return grid[:, bar : columns - bar]
