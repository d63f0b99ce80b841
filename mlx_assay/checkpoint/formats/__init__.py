"""Weight files: safetensors and PyTorch's pickles, and the index that lists them."""
