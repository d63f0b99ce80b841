"""LoRA adapters from PEFT or mlx-lm, and checkpoints that have one merged in."""

from mlx_assay.checkpoint.lora.files import ADAPTER_CONFIG, Adapter, open_adapter, read_adapter
from mlx_assay.checkpoint.lora.merge import with_adapter

__all__ = ["ADAPTER_CONFIG", "Adapter", "open_adapter", "read_adapter", "with_adapter"]
