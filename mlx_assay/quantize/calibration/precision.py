"""The fastest arithmetic that is exact enough for statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def product_dtype(device: torch.device) -> torch.dtype:
    """Models are trained in bfloat16, and it is three times as fast where the hardware has it."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def relaxed_float32() -> Iterator[None]:
    """Let a CPU's float32 products round their inputs, though not their sums.

    This also takes them from MKL to oneDNN, which is half as fast again on AMD's processors.
    """
    matmul = torch.backends.mkldnn.matmul
    saved, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = saved
