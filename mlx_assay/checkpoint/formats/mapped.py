"""A tensor that lies in row-major order in one of a source's files."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.errors import InputError

MAX_AXES = 8
# MLX's shapes are 32-bit.
MAX_AXIS_LENGTH = 2**31 - 1
# Faulting the pages in with one call is several times cheaper than one fault at a time.
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
# Before Python 3.13, each `mmap.mmap` keeps a file open, and macOS allows 256. The C function does not.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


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
    return np.asarray(_Pages(locate(), first - skipped, length, _POPULATE))[skipped:].view(dtype)


def map_npy(path: Path) -> np.ndarray:
    """What `np.load(path, mmap_mode="r")` gives for a file of `disk.write_array`, with no file left open."""
    shape, dtype, start = _npy_header(path)
    pages = _Pages(path, 0, start + math.prod(shape) * dtype.itemsize, 0)
    return np.asarray(pages)[start:].view(dtype).reshape(shape)


def npy_tensor(path: Path) -> LazyTensor:
    """A file of `disk.write_array`, which any thread may read.

    NumPy parses a header with `ast`, and before Python 3.11.8 two threads that parse at once can raise a
    SystemError (CPython issue 106905). So the header is read here, and never again.
    """
    shape, dtype, start = _npy_header(path)
    return LazyTensor(shape, dtype, partial(map_elements, lambda: path, start, dtype))


def _npy_header(path: Path) -> tuple[tuple[int, ...], np.dtype, int]:
    """The shape, the dtype, and the offset of the first element."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        return shape, dtype, file.tell()


class _Pages:
    """Bytes of a file, mapped read-only for as long as an array uses them."""

    def __init__(self, path: Path, offset: int, length: int, flags: int) -> None:
        with path.open("rb") as file:
            # Reading a page past the end of a file would kill the process.
            if offset + length > os.fstat(file.fileno()).st_size:
                raise InputError(f"{path} became shorter while it was read. Try again once it is whole.")
            address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED | flags, file.fileno(), offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        # A worker thread may still be reading when the interpreter exits.
        weakref.finalize(self, _libc.munmap, address, length).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (length,),
            "typestr": "|u1",
            "data": (address, True),
        }
