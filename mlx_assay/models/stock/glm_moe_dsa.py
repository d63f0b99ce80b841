"""GLM MoE with sparse attention: mlx-lm counts the dense layers, and reads only `rope_parameters`."""

from mlx_assay.models.fixes import (
    Fixes,
    dense_layers,
    nested_rope,
)

FIXES = Fixes(spell=lambda config: dense_layers(config) | nested_rope(config))
