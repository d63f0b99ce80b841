"""PyTorch references for the families that transformers lacks or gets wrong, built from its parts."""
