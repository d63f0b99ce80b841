"""Gemma 3's text model: mlx-lm takes the windows' period, and rounds one constant."""

from mlx_assay.models.fixes import (
    Fixes,
    rounded_embedding_scale,
    window_period,
)

FIXES = Fixes(spell=window_period, deviations=rounded_embedding_scale, splits=True)
