"""Qwen3-VL: mlx-vlm knows its tower by the model's own type."""

from mlx_assay.models.fixes import Fixes, tower_named_as_model

FIXES = Fixes(spell_for_vlm=tower_named_as_model, without_images="qwen3")
