"""Convert Hugging Face checkpoints to MLX, quantize them, and prove the result against PyTorch."""

import os

from mlx_assay.upstream.blas import use_tuned_blas

__version__ = "0.2.0"

# MLX reads both when it is first imported. TF32 would hide float32 differences on a GPU.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
use_tuned_blas()
