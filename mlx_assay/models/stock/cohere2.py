"""Cohere 2: mlx-lm takes the windows' period, not each layer's kind."""

from mlx_assay.models.fixes import (
    Fixes,
    window_period,
)

FIXES = Fixes(spell=window_period)
