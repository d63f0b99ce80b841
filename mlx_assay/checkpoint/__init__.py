"""Folders and Hub repos as lazy named tensors, and the safetensors format."""

from mlx_assay.checkpoint.reader import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import Config

__all__ = ["Checkpoint", "Config", "LazyTensor", "open_checkpoint"]
