"""Muse Spark: mlx-vlm's model takes whole pictures, and transformers' takes their patches."""

from mlx_assay.models.fixes import Fixes

FIXES = Fixes(has_own_inputs=True)
