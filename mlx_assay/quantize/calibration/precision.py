"""The fastest arithmetic that is exact enough for statistics."""

import os
from functools import cache

import torch
from torch import Tensor

# On a CPU, PyTorch and oneDNN each keep 1,024 compiled bfloat16 products, one a shape. Every expert has
# another number of tokens, so these would grow to gigabytes. Both are read at the first such product.
for _capacity in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_capacity, "32")


def narrowed(values: Tensor) -> Tensor:
    """The values in the dtype that large products are taken in."""
    return values.to(_product_dtype(values.device))


@cache
def _product_dtype(device: torch.device) -> torch.dtype:
    """Models are trained in bfloat16, and it is three times as fast where the hardware has it."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
