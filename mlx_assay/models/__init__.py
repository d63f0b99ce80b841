"""MLX models: the families that we run exactly, and the stock definitions for all others."""
