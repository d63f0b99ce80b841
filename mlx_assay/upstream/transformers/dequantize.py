"""transformers' own dequantizers, for one tensor. Its public way to them loads a whole model."""

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, _dequantize_fp8_weight


def dequantize_small_floats(
    codes: torch.Tensor, scales: torch.Tensor, block: list[int] | None = None
) -> torch.Tensor:
    """FP8, or FP4 in pairs, with a scale for the tensor, each row or each block. The result is float32."""
    if codes.dtype == torch.uint8:
        codes = codes.view(torch.int8)
    if scales.numel() == 1:
        scales = scales.reshape(()).expand(*codes.shape[:-2], 1, 1)
    scales = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    # The loader's function takes the block from the shapes, which is wrong where the last one is cut short.
    if block and codes.is_floating_point() and scales.is_floating_point():
        counts = tuple(-(-length // size) for length, size in zip(codes.shape[-2:], block, strict=True))
        if counts == scales.shape[-2:]:
            return _dequantize_fp8_weight(codes, scales, block, torch.float32)
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
