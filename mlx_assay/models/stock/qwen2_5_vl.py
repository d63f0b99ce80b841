"""Qwen2.5-VL's config is flattened as Qwen2-VL's is."""

from mlx_assay.models.stock import qwen2_vl

FIXES = qwen2_vl.FIXES
