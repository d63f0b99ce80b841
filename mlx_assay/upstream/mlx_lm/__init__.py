"""Where we depend on mlx-lm's internals."""
