"""Where we depend on mlx-vlm's internals."""
