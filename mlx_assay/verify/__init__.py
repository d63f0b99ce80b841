"""Prove an MLX folder against PyTorch, and find the fault if it has one."""

from mlx_assay.verify.api import CheckCouldNotRun, verify
from mlx_assay.verify.comparison import compare
from mlx_assay.verify.report.schema import Report, read_report

__all__ = ["CheckCouldNotRun", "Report", "compare", "read_report", "verify"]
