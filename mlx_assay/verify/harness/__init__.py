"""Run a folder's MLX model and its PyTorch source on the same inputs, one block at a time."""
