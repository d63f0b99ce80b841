"""Gemma 4 Unified's text model is spelled as Gemma 4's is."""

from mlx_assay.models.stock import gemma4_text

FIXES = gemma4_text.FIXES
