"""OLMo Hybrid: transformers saves its norms under other names, and its convolution cut differently."""

import mlx.core as mx

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    Shapes,
    Weights,
)

_RENAMES = {
    r"\.attention_layer_norm": ".input_layernorm",
    r"\.feedforward_layer_norm": ".post_attention_layernorm",
}


def relayout(weights: Weights, shapes: Shapes, config: Config) -> Weights:
    """transformers saves its one convolution in equal thirds, though values are wider than keys."""
    for name in [name for name in weights if name.endswith(".q_conv1d.weight")]:
        names = [name.replace(".q_conv1d", f".{part}_conv1d") for part in "qkv"]
        whole, keys = mx.concatenate([weights[part] for part in names]), shapes[name][0]
        weights.update(zip(names, mx.split(whole, [keys, 2 * keys]), strict=True))
    return weights


FIXES = Fixes(relayout=relayout, renames=_RENAMES)
