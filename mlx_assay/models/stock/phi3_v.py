"""Phi-3-Vision, which `families/` defines: its decoder is Phi-3."""

from mlx_assay.models.fixes import Fixes

FIXES = Fixes(without_images="phi3")
