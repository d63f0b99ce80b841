"""One model on the processes that `mlx.launch` starts."""
