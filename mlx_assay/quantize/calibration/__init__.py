"""Quantization that is fitted to text. The arithmetic needs PyTorch alone, and runs on any of its devices."""
