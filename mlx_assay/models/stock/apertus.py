"""Apertus: mlx-lm needs two switches that transformers fixes in code."""

from mlx_assay.models.fixes import (
    Fixes,
    unless_given,
)

FIXES = Fixes(spell=lambda config: unless_given(config, post_norm=False, qk_norm=True))
