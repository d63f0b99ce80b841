"""Kimi Linear: mlx-lm reads its makers' config and tensor names."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    dense_layers,
    entries_equal,
    unless_given,
)


def spell(config: Config) -> Config:
    linear = entries_equal(config, "layer_types", "linear_attention")
    settings = {
        "kda_layers": [number for number, is_linear in enumerate(linear, 1) if is_linear],
        "full_attn_layers": [number for number, is_linear in enumerate(linear, 1) if not is_linear],
        "num_heads": config["linear_num_heads"],
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
    }
    given = unless_given(config, linear_attn_config=settings, rope_theta=10000.0, mla_use_nope=True)
    return given | dense_layers(config)


FIXES = Fixes(spell=spell, renames={r"\.block_sparse_moe\.": ".mlp."})
