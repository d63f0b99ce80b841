"""The PyTorch model of a checkpoint, run a block at a time."""
