"""Prove an MLX folder against PyTorch, and find the fault if it has one."""

from mlx_assay.verify.api import verify
from mlx_assay.verify.comparison import compare
from mlx_assay.verify.report.schema import Report, read_report

__all__ = ["Report", "compare", "read_report", "verify"]
