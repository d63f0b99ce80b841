"""Mistral Large 4: its tower is stored for interleaved RoPE, and mlx-vlm's rotates halves."""

import re

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, Shapes, Weights


def relayout(weights: Weights, shapes: Shapes, config: Config) -> Weights:
    for name, weight in weights.items():
        if re.fullmatch(r"vision_encoder\..*\.w[qk]\.weight", name):
            pairs = weight.reshape(config["vision_config"]["num_attention_heads"], -1, 2, weight.shape[1])
            weights[name] = pairs.swapaxes(1, 2).reshape(weight.shape)
    return weights


FIXES = Fixes(relayout=relayout)
