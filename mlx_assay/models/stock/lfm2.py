"""LFM2: mlx-lm needs a key that transformers has dropped."""

from mlx_assay.models.fixes import (
    Fixes,
    unless_given,
)

FIXES = Fixes(spell=lambda config: unless_given(config, block_dim=config["hidden_size"]))
