"""Mellum needs no fix, and can be split by layers."""

from mlx_assay.models.fixes import Fixes

FIXES = Fixes(splits=True)
