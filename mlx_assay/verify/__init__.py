"""Prove an MLX folder against PyTorch, and find the fault if it has one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlx_assay.verify.report.schema import Report, read_report

if TYPE_CHECKING:
    from mlx_assay.verify.api import CheckCouldNotRun, verify
    from mlx_assay.verify.comparison import compare

__all__ = ["CheckCouldNotRun", "Report", "compare", "read_report", "verify"]
_HOMES = {"CheckCouldNotRun": "api", "verify": "api", "compare": "comparison"}


def __getattr__(name: str) -> Any:
    """Reading a report must not wait for PyTorch to be imported."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
