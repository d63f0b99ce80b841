"""The general rules for text families that run on mlx-lm's definitions."""
