"""Between NumPy and MLX, whose buffers do not name bfloat16 or 8-bit floats."""

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.tensor import BFLOAT16


def mlx_dtype(dtype: np.dtype) -> mx.Dtype:
    """8-bit floats stay bytes, as `mx.load` leaves them."""
    if dtype.name.startswith("float8"):
        return mx.uint8
    return mx.bool_ if dtype.kind == "b" else getattr(mx, dtype.name)


def numpy_dtype(dtype: mx.Dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("mlx.core."))


def to_mlx(array: np.ndarray) -> mx.array:
    if array.dtype == BFLOAT16:
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array.view(numpy_dtype(mlx_dtype(array.dtype))))


def to_numpy(array: mx.array) -> np.ndarray:
    if array.dtype == mx.bfloat16:
        return np.asarray(array.view(mx.uint16)).view(BFLOAT16)
    return np.asarray(array)
