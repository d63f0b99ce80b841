"""MiniMax-M2 runs on mlx-lm's `minimax`."""

from mlx_assay.models.stock import minimax

FIXES = minimax.FIXES
