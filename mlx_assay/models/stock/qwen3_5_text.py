"""Qwen3.5's text half: mlx-lm reads only `rope_parameters`."""

from mlx_assay.models.fixes import (
    Fixes,
    nested_rope,
)

FIXES = Fixes(spell=nested_rope)
