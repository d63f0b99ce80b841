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

    @staticmethod
    def of(array: np.ndarray) -> "LazyTensor":
        flat = array.reshape(-1)
        return LazyTensor(array.shape, array.dtype, lambda start, stop: flat[start:stop])

    @staticmethod
    def by_rows(
        shape: tuple[int, ...], dtype: np.dtype, rows: Callable[[int, int], np.ndarray]
    ) -> "LazyTensor":
        """From a function that gives rows `[start, stop)` of the tensor seen as `[rows, last axis]`."""
        length = shape[-1]

        def read_flat(start: int, stop: int) -> np.ndarray:
            if start == stop:
                return np.empty(0, dtype)
            first = start // length
            flat = rows(first, -(-stop // length)).astype(dtype, copy=False).reshape(-1)
            return flat[start - first * length : stop - first * length]

        return LazyTensor(shape, dtype, read_flat)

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

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """`[stop - start, last axis]`, counting rows through all the other axes."""
        length = self.shape[-1]
        return self.read_flat(start * length, stop * length).reshape(stop - start, length)

    def cast(self, dtype: np.dtype) -> "LazyTensor":
        def read(start: int, stop: int) -> np.ndarray:
            # An overflow is refused where the weights are written, with the tensor's name.
            with np.errstate(over="ignore", invalid="ignore"):
                return self.read_flat(start, stop).astype(dtype, copy=False)

        return LazyTensor(self.shape, dtype, read)

    def peek(self, start: int, stop: int) -> np.ndarray:
        """A few elements, without downloading their file where that can be helped."""
        return self.read_flat(start, stop)
