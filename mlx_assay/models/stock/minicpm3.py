"""MiniCPM3: mlx-lm knows no RoPE but LongRoPE, and no tied head."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    unless_given,
)


def spell(config: Config) -> Config:
    """The definition always takes LongRoPE, which factors of 1 over the whole context switch off."""
    ones = [1.0] * (config["qk_rope_head_dim"] // 2)
    plain = {"type": "longrope", "rope_type": "longrope", "short_factor": ones, "long_factor": ones}
    context = {"original_max_position_embeddings": config["max_position_embeddings"]}
    # It scales the logits only for a head of their own, so a tied model gets a copy of its embedding.
    return unless_given(config, rope_scaling=plain | context) | {"tie_word_embeddings": False}


FIXES = Fixes(spell=spell, only_scaling="longrope")
