"""Text from a model: what `mlx-assay generate` runs."""
