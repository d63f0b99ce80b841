"""MiniMax: mlx-lm's definition of this name is MiniMax-M2."""

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.fixes import (
    Fixes,
    entries_equal,
    unless_given,
)


def spell(config: Config) -> Config:
    if any(entries_equal(config, "layer_types", "linear_attention")) or 0 in config.get("attn_type_list", ()):
        raise InputError("mlx-lm's minimax is MiniMax-M2, and lacks this model's lightning attention.")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rotated = int(head_dim * config.get("partial_rotary_factor", 1.0))
    return unless_given(config, rotary_dim=rotated, shared_intermediate_size=0)


FIXES = Fixes(spell=spell)
