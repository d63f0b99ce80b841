"""Mamba-2: mlx-lm needs the inner width, which transformers derives."""

from mlx_assay.models.fixes import (
    Fixes,
    unless_given,
)

FIXES = Fixes(
    spell=lambda config: unless_given(config, intermediate_size=config["expand"] * config["hidden_size"])
)
