"""Gemma 3n: mlx-vlm departs on any prompt, and wants tensors that transformers no longer saves."""

import re
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes, Shapes, Weights

_KEYS_AND_VALUES = re.compile(
    r"language_model\.model\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.weight"
)


def relayout(weights: Weights, shapes: Shapes, config: Config) -> Weights:
    """transformers 5 does not save the sharing layers' own projections. mlx-vlm loads them, and uses none."""
    text = config["text_config"]
    first = text["num_hidden_layers"] - text.get("num_kv_shared_layers", 0)
    for name, shape in shapes.items():
        if (match := _KEYS_AND_VALUES.fullmatch(name)) and int(match[1]) >= first:
            attention = f"layers.{match[1]}.self_attn."
            for query in [key for key in weights if key.endswith(f"{attention}q_norm.weight")]:
                weights.setdefault(query.replace("q_norm", match[2]), mx.zeros(shape, weights[query].dtype))
    return weights


def mend_model(model: nn.Module) -> None:
    from mlx_assay.upstream.mlx_vlm.models import rewind_sharing_queries

    rewind_sharing_queries(model.language_model.model)


def mend_features(model: nn.Module, config: Config, ids: mx.array, features: Any) -> None:
    is_text = (ids < model.embed_vision.vocab_offset) & (ids != model.config.image_token_id)
    embeddings = features.inputs_embeds
    features.inputs_embeds = mx.where(
        is_text[..., None], embeddings * embeddings.shape[-1] ** 0.5, embeddings
    )


def deviations(config: Config) -> Iterator[Deviation]:
    yield Deviation("embedding-scale", "mlx-vlm", "leaves a prompt's embeddings without their scale")
    words = "pads the tower's strided keys and values on both sides, and PyTorch on one"
    yield Deviation("image-padding", "mlx-vlm", words)
    if (config.get("text_config") or {}).get("num_kv_shared_layers"):
        words = "gives queries the positions that follow their own, in the layers that share keys and values"
        yield Deviation("shared-positions", "mlx-vlm", words)


FIXES = Fixes(
    relayout=relayout,
    mend_model=mend_model,
    mend_features=mend_features,
    deviations=deviations,
    reference_needs="timm",
)
