"""MLX models: the families that we run exactly, and the stock definitions for all others."""

from mlx_assay.models.load import load_model

__all__ = ["load_model"]
