"""Round-to-nearest quantization of rows of weights."""

from types import ModuleType

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.arrays import to_mlx, to_numpy
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.kernels import load_kernel
from mlx_assay.quantize.width import Width

# In the order of the enum in _affine.c.
_KERNEL_DTYPES = [FLOAT_DTYPES[name] for name in ("bfloat16", "float16", "float32")]


class NotFinite(ValueError):
    """A weight is NaN or infinite."""


def quantize(weights: np.ndarray, width: Width) -> list[np.ndarray]:
    """`mx.quantize` for `[..., inputs]`: the codes, the scales and, if affine, the biases.

    It releases the GIL, so callers get one core for each thread that they call it from.
    """
    on_cpu = mx.default_device() == mx.cpu
    if width.mode == "affine" and on_cpu and (kernel := load_kernel("quantize._affine")):
        return _quantize_affine(kernel, weights, width)
    check_finite(weights)
    parts = mx.quantize(to_mlx(weights), width.group_size, width.bits, mode=width.mode)
    mx.eval(parts)
    return [to_numpy(part) for part in parts]


def check_finite(values: np.ndarray) -> None:
    if values.dtype.itemsize == 2:
        # NumPy tests 16-bit floats one at a time, and integers with SIMD.
        infinity = np.array(np.inf, values.dtype).view(np.uint16)
        finite = (values.view(np.uint16) & 0x7FFF).max(initial=0) < infinity
    else:
        finite = np.isfinite(values).all()
    if not finite:
        raise NotFinite


def _quantize_affine(kernel: ModuleType, weights: np.ndarray, width: Width) -> list[np.ndarray]:
    packed, groups, _ = width.stored("", weights.shape, weights.dtype)
    codes = np.empty(packed.shape, packed.dtype)
    scales, biases = np.empty((2, *groups.shape), np.float32)
    raw = np.ascontiguousarray(weights).view(np.uint8)
    dtype = _KERNEL_DTYPES.index(weights.dtype)
    if not kernel.quantize(raw, dtype, width.group_size, width.bits, codes, scales, biases):
        raise NotFinite
    return [codes, scales.astype(weights.dtype, copy=False), biases.astype(weights.dtype, copy=False)]
