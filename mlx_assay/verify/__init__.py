"""Prove an MLX folder against PyTorch, and find the fault if it has one."""

from mlx_assay.verify.comparison import compare
from mlx_assay.verify.report import Report, read_report
from mlx_assay.verify.run import verify

__all__ = ["Report", "compare", "read_report", "verify"]
