"""Round-to-nearest quantization of rows of weights."""

from types import ModuleType

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.arrays import to_mlx, to_numpy
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.devices.mlx_gpu import mlx_check, uses_gpu
from mlx_assay.devices.trust import DeviceFault, SelfCheck, distrust, passes, require_as_exact
from mlx_assay.kernels import load_kernel
from mlx_assay.quantize.width import Width

# In the order of the enum in _affine.c.
_KERNEL_DTYPES = [FLOAT_DTYPES[name] for name in ("bfloat16", "float16", "float32")]
# Of each call on a GPU.
_CHECKED_ELEMENTS = 4096


class NotFinite(ValueError):
    """A weight is NaN or infinite."""


def quantize(weights: np.ndarray, width: Width) -> list[np.ndarray]:
    """`mx.quantize` for `[..., inputs]`: the codes, the scales and, if affine, the biases.

    It releases the GIL, so callers get one core for each thread that they call it from.
    """
    if uses_gpu() and weights.size and passes(check := rounding_check(width, weights.dtype)):
        try:
            return _on_gpu(weights, width, _CHECKED_ELEMENTS)
        except (DeviceFault, RuntimeError) as error:
            distrust(check, error)
    return _on_cpu(weights, width)


def rounding_check(width: Width, dtype: np.dtype) -> SelfCheck:
    def run() -> None:
        for shape in ((1, 128), (7, 384), (33, 2048)):
            weights = (np.random.default_rng(0).normal(size=shape) / 50).astype(dtype)
            _on_gpu(weights, width, weights.size)

    return mlx_check(f"rounding {dtype.name} to {width}", run)


def _on_cpu(weights: np.ndarray, width: Width) -> list[np.ndarray]:
    if width.mode == "affine" and (kernel := load_kernel("quantize._affine")):
        return _quantize_affine(kernel, weights, width)
    return _with_mlx(weights, width, mx.cpu)


def _on_gpu(weights: np.ndarray, width: Width, checked: int) -> list[np.ndarray]:
    """The CPU rounds some rows too: the first, the last, and others up to `checked` elements.

    A GPU rounds ties away from zero and the CPU to even, so errors are compared and not codes.
    """
    parts = _with_mlx(weights, width, mx.gpu)
    rows = weights.reshape(-1, weights.shape[-1])
    chosen = (
        np.linspace(0, len(rows) - 1, min(len(rows), max(2, checked // rows.shape[1]))).round().astype(int)
    )
    sample = [part.reshape(len(rows), -1)[chosen] for part in parts]
    found, expected = (_errors(each, rows[chosen], width) for each in (sample, _on_cpu(rows[chosen], width)))
    require_as_exact("mx.quantize", found, expected)
    return parts


def _errors(parts: list[np.ndarray], weights: np.ndarray, width: Width) -> np.ndarray:
    codes, *others = (
        mx.array(part.astype(np.float32) if part.dtype == weights.dtype else part) for part in parts
    )
    settings = {"group_size": width.group_size, "bits": width.bits, "mode": width.mode, "dtype": mx.float32}
    return np.asarray(mx.dequantize(codes, *others, **settings, stream=mx.cpu)) - weights.astype(np.float32)


def _with_mlx(weights: np.ndarray, width: Width, device: mx.DeviceType) -> list[np.ndarray]:
    check_finite(weights)
    parts = mx.quantize(to_mlx(weights), width.group_size, width.bits, mode=width.mode, stream=device)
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
