"""EXAONE MoE: mlx-lm takes a flag for each layer with experts."""

from mlx_assay.models.fixes import (
    Fixes,
    entries_equal,
    unless_given,
)

FIXES = Fixes(
    spell=lambda config: unless_given(config, is_moe_layer=entries_equal(config, "mlp_layer_types", "sparse"))
)
