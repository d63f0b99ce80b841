"""Qwen3-Next: mlx-vlm derives its draft head's RoPE only from transformers 4's keys."""

from mlx_assay.models.fixes import Fixes

FIXES = Fixes(spell_for_drafts=lambda config: {"rope_parameters": None})
