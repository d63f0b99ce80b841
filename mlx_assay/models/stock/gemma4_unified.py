"""Gemma 4 Unified runs on Gemma 4's decoder in mlx-vlm, and departs as that does."""

from mlx_assay.models.stock import gemma4

FIXES = gemma4.FIXES
