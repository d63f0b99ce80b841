"""Llama 4: mlx-vlm needs a key that transformers has dropped, and never reads it."""

from mlx_assay.models.fixes import Fixes, with_keys

FIXES = Fixes(spell_for_vlm=lambda config: with_keys(config, "vision_config", vision_feature_layer=-1))
