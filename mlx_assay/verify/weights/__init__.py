"""Compare a folder's stored tensors with the source's. Nothing here runs PyTorch."""
