"""What the calibrated methods share: efforts, text, target weights, replay of a block, and files on disk.

It needs PyTorch, and runs on any of its devices. `quantize/calibrate.py` drives it.
"""
