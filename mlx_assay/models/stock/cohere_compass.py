"""Cohere Compass: mlx-vlm's processor reads its settings from where transformers 4 saved them."""

from mlx_assay.models.fixes import Fixes

FIXES = Fixes(needs_image_file=True)
