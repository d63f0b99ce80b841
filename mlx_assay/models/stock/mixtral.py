"""Mixtral: mlx-lm ignores RoPE scaling. Its Bailing MoE has that, and routes in the same way."""

import re

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, Shapes, Weights
from mlx_assay.transforms import Transform
from mlx_assay.transforms.moves import Rename
from mlx_assay.transforms.retype import as_bailing_moe

_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def repair(config: Config) -> Transform | None:
    experts = {
        "num_experts": config["num_local_experts"],
        "num_experts_per_tok": config["num_experts_per_tok"],
        "moe_intermediate_size": config["intermediate_size"],
        "num_shared_experts": 0,
        "first_k_dense_replace": 0,
    }
    block = Rename("block_sparse_moe", "mlp")
    return None if config["sliding_window"] else as_bailing_moe(config, experts, block)


def relayout(weights: Weights, shapes: Shapes, config: Config) -> Weights:
    """Only a repaired model has Mistral's names for the experts under `mlp`, where they are not known."""
    expert = re.compile(r"(\.mlp\.experts\.\d+\.)(w[123])\b")
    return {expert.sub(lambda found: found[1] + _NAMES[found[2]], name): weights[name] for name in weights}


FIXES = Fixes(relayout=relayout, repair=repair, mends=("rope-scaling",), splits=True)
