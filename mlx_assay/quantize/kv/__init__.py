"""KV caches: quantized, measured for each model, and saved as prompt caches."""

from mlx_assay.quantize.kv.layers import make_cache, reorder
from mlx_assay.quantize.kv.setting import Setting, setting_for

__all__ = ["Setting", "make_cache", "reorder", "setting_for"]
