"""Proof against PyTorch."""
