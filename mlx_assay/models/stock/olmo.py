"""The first OLMo: mlx-lm's definition is for another layout."""

from mlx_assay.models.fixes import (
    Fixes,
)

FIXES = Fixes(
    refusal=lambda config: "mlx-lm's olmo reads AI2's own layout, through AI2's package. Use OLMo 2 or later."
)
