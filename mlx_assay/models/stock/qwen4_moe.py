"""Qwen4-MoE: mlx-vlm knows its tower by the model's own type, and its draft head departs in one norm."""

from mlx_assay.models.fixes import Fixes, tower_named_as_model

FIXES = Fixes(
    spell_for_vlm=tower_named_as_model,
    draft_deviation="normalizes the model's streams together, and PyTorch each alone",
)
