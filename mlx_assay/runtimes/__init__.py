"""The runtimes that people open a folder with: mlx-lm and mlx-vlm, which are run, and Swift, which is not."""
