"""The PyTorch model of a checkpoint, in one layer's memory."""
