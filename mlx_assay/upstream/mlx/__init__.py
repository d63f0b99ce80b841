"""Where we depend on MLX's internals."""
