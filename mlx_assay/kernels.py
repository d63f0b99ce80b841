"""The compiled kernels, which an installation lacks if it was built with no C compiler.

Without them, MLX's own operations round, expand and multiply weights, PyTorch's search for calibration's
grids, and on Linux MLX keeps its slow BLAS.
"""

import importlib
import sys
import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import mlx.core as mx
import numpy as np

from mlx_assay.log import logger, notice

_MODULES = ("quantize._affine", "quantize._grids", "models._packed")
_BLAS = "upstream._cblas"
# Weights are rounded in several threads, and only the first of them should give the notice.
_first_use = threading.Lock()


def load_kernel(name: str) -> ModuleType | None:
    """A compiled module, such as `models._packed`, or None. The first call tells of any that are missing."""
    with _first_use:
        _tell_of_missing()
    return _import(name)


def expand_packed(parts: Sequence[np.ndarray], group_size: int, bits: int, out: np.ndarray) -> None:
    """Fill `out`, float32 `[..., inputs]`, with affine-quantized weights, on the CPU.

    `parts` are contiguous: the uint32 codes, then float32 scales and biases `[..., groups]`.
    """
    if kernel := load_kernel("models._packed"):
        kernel.apply(*parts, group_size, bits, out.shape[-1], out)
    else:
        out[...] = mx.dequantize(*map(mx.array, parts), group_size, bits, stream=mx.cpu)


def multiply_packed(parts: Sequence[np.ndarray], group_size: int, bits: int, x: np.ndarray) -> np.ndarray:
    """Float32 `[tokens, inputs]` times the transpose of such weights: `[tokens, outputs]`."""
    if kernel := load_kernel("models._packed"):
        product = np.empty((len(parts[0]), len(x)), np.float32)
        kernel.apply(*parts, group_size, bits, x.shape[-1], product, x)
        return product.T
    arrays = map(mx.array, (x, *parts))
    return np.asarray(mx.quantized_matmul(*arrays, group_size=group_size, bits=bits, stream=mx.cpu))


def missing_kernels() -> list[str]:
    missing = [name for name in _MODULES if not _import(name)]
    # This one is a plain C library, which cannot be imported.
    if sys.platform == "linux" and not find_spec(f"mlx_assay.{_BLAS}"):
        missing.append(_BLAS)
    return missing


@cache
def _import(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"mlx_assay.{name}")
    except ImportError:
        logger.debug("Cannot load the kernel %s", name, exc_info=True)
        return None


@cache
def _tell_of_missing() -> None:
    if missing_kernels():
        compiler = "`xcode-select --install`" if sys.platform == "darwin" else "gcc and Python's headers"
        notice(
            "mlx-assay was installed without its C kernels, so MLX's own operations run in their place. "
            "On a CPU they are many times slower. To get the kernels, install a wheel, or get a C compiler "
            f"({compiler}) and reinstall with --no-cache-dir."
        )
