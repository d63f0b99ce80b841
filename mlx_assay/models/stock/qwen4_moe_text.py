"""Qwen4-MoE's text half has the whole model's draft head."""

from mlx_assay.models.fixes import Fixes
from mlx_assay.models.stock import qwen4_moe

FIXES = Fixes(draft_deviation=qwen4_moe.FIXES.draft_deviation)
