"""DeepSeek-V3.2: mlx-lm counts the dense layers."""

from mlx_assay.models.fixes import (
    Fixes,
    dense_layers,
)

FIXES = Fixes(spell=dense_layers)
