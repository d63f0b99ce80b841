"""MLX models: the families that we run exactly, and the stock definitions for all others."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.devices.mlx_checks import checks_to_run
from mlx_assay.devices.mlx_gpu import choose_device
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.parts.ranges import PART_FILE


def load_model(folder: str | Path, *, layers: range | None = None) -> nn.Module:
    """The model in a folder or a Hub repo, called as `model(ids, cache=None) -> logits`.

    Vision models also take `pixel_values` and, for Phi-3-Vision, `image_sizes`. A folder that `split` wrote,
    or `layers` of any folder, gives a part: ids or hidden states in, and hidden states or logits out.
    """
    checkpoint = open_checkpoint(folder)
    if layers is None and PART_FILE not in checkpoint.source.files:
        model = lazy_model(checkpoint)
    else:
        from mlx_assay.models.parts.model import lazy_part

        model = lazy_part(checkpoint, layers)
    choose_device(lambda: checks_to_run(model))
    mx.eval(model.parameters())
    return model
