"""Whisper: its MLX network, its PyTorch reference, and its Family."""
