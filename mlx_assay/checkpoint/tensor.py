"""A tensor known by its shape and dtype, and read on demand."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = {"bfloat16": BFLOAT16, "float16": np.dtype("float16"), "float32": np.dtype("float32")}


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    read_flat: Callable[[int, int], np.ndarray] = field(repr=False, compare=False)
    """Elements `[start, stop)` in row-major order. The result may be a read-only view of a mapped file."""

    @classmethod
    def of(cls, array: np.ndarray) -> "LazyTensor":
        flat = array.reshape(-1)
        return cls(array.shape, array.dtype, lambda start, stop: flat[start:stop])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f" or self.dtype == BFLOAT16

    def read(self) -> np.ndarray:
        return self.read_flat(0, self.size).reshape(self.shape)
