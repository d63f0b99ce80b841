"""From a source to a Plan, and from the Plan to an MLX folder."""

from mlx_assay.convert.api import Conversion, convert

__all__ = ["Conversion", "convert"]
