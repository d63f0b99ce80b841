"""Gemma 4 with its towers: mlx-vlm departs in two ways on images, each in some configs only."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes


def _other_padding(config: Config) -> int | None:
    """The padding token, if it matters and is not 0. It is 0 in every release of Google's."""
    text = config.get("text_config") or {}
    return (text.get("hidden_size_per_layer_input") and text.get("pad_token_id")) or None


def _sees_ahead(config: Config) -> bool:
    """Whether an image's tokens attend to its later ones, as in the two largest releases."""
    return (config.get("text_config") or {}).get("use_bidirectional_attention") == "vision"


def mend_features(model: nn.Module, config: Config, ids: mx.array, features: Any) -> None:
    if padding := _other_padding(config):
        tokens = mx.where(ids == config["image_token_id"], padding, ids)
        features.per_layer_inputs = model.language_model.model.get_per_layer_inputs(tokens)
    if _sees_ahead(config):
        from mlx_assay.upstream.mlx_vlm.models import keep_full_layers_causal

        keep_full_layers_causal(model.language_model.model)


def deviations(config: Config) -> Iterator[Deviation]:
    # No folder can repair this: token 0 reads the same row, and only other ids for the tokens would free it.
    if padding := _other_padding(config):
        words = (
            f"gives image tokens the per-layer input of token 0, where PyTorch takes pad_token_id, {padding}"
        )
        yield Deviation("image-padding", "mlx-vlm", words)
    if _sees_ahead(config):
        words = (
            "lets an image's tokens see its later ones in every layer, and PyTorch only in the windowed ones"
        )
        yield Deviation("image-mask", "mlx-vlm", words)


FIXES = Fixes(mend_features=mend_features, deviations=deviations)
