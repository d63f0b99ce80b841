"""Bailing hybrid: mlx-lm knows the architecture, and one projection, by its makers' names."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
)


def spell(config: Config) -> Config:
    if config.get("architectures") != ["BailingHybridForCausalLM"]:
        return {}
    return {
        "architectures": ["BailingMoeV3ForCausalLM"],
        "moe_shared_expert_intermediate_size": config["moe_intermediate_size"],
    }


FIXES = Fixes(
    spell=spell,
    spell_for_drafts=lambda config: {"norm_topk_prob": config["norm_topk_prob"]},
    renames={r"\.dense\.": ".o_proj."},
)
