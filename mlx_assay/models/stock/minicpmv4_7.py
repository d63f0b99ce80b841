"""MiniCPM-V 4.7 takes its pictures as MiniCPM-V 4.6 does."""

from mlx_assay.models.stock import minicpmv4_6

FIXES = minicpmv4_6.FIXES
