"""Changes to a model's config and tensors that keep its function, as plain data."""

from mlx_assay.transforms.transform import Transform

__all__ = ["Transform"]
