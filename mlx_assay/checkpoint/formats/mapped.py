"""A tensor that lies in row-major order in one of a source's files."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import LazyTensor

MAX_AXES = 8
# MLX's shapes are 32-bit.
MAX_AXIS_LENGTH = 2**31 - 1
# Faulting the pages in with one call is several times cheaper than one fault at a time.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


@dataclass(frozen=True)
class _StoredTensor(LazyTensor):
    read_bytes: Callable[[int, int], bytes] = field(repr=False, compare=False)

    def peek(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        return np.frombuffer(self.read_bytes(start * size, stop * size), np.uint8).view(self.dtype)


def stored_tensor(
    source: Source, file: str, offset: int, shape: tuple[int, ...], dtype: np.dtype
) -> LazyTensor:
    return _StoredTensor(
        shape,
        dtype,
        partial(map_elements, partial(source.path, file), offset, dtype),
        lambda start, stop: source.read(file, offset + start, offset + stop),
    )


def map_elements(
    locate: Callable[[], Path], offset: int, dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    """Elements `[start, stop)` of an array at `offset`. Their pages leave memory with the result."""
    if start == stop:
        return np.empty(0, dtype)
    first = offset + start * dtype.itemsize
    skipped = first % mmap.ALLOCATIONGRANULARITY
    length = skipped + (stop - start) * dtype.itemsize
    with locate().open("rb") as file:
        pages = mmap.mmap(file.fileno(), length, _MAP_FLAGS, mmap.PROT_READ, offset=first - skipped)
    return np.frombuffer(pages, np.uint8, offset=skipped).view(dtype)
