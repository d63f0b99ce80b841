"""The safetensors layout.

The safetensors package reads whole tensors and writes from memory. Streaming needs byte offsets, to map
part of a tensor and to write a header before its data exists.
"""

import json
import math
import mmap
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import MAX_TEXT_BYTES, parse_object
from mlx_assay.errors import InputError

DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype("float64"),
    "F32": np.dtype("float32"),
    "F16": np.dtype("float16"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "BOOL": np.dtype("bool"),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
# Faulting the pages in with one call is several times cheaper than one fault at a time.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
_LENGTH_BYTES = 8


def read_header(source: Source, name: str) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The tensors and the metadata of one file. Its data is neither read nor downloaded."""
    size = source.files[name]
    start = source.read_start(name, min(size, _LENGTH_BYTES))
    if start == b"version ":
        raise InputError(f"{name} is a Git LFS pointer, not weights. Run `git lfs pull` in {source.id}.")
    data_start = _LENGTH_BYTES + int.from_bytes(start, "little")
    if data_start > size:
        raise InputError(f"{name} is truncated or is not a safetensors file. Download it again.")
    if data_start > MAX_TEXT_BYTES:
        raise InputError(f"The header of {name} is past the limit of 100 MB. Download it again.")
    header = parse_object(source.read_start(name, data_start)[_LENGTH_BYTES:], f"The header of {name}")
    metadata = header.pop("__metadata__", None)
    locate = partial(source.path, name)
    tensors = {}
    for key, entry in header.items():
        shape, dtype, begin, end = _parse_entry(entry, key, name)
        if data_start + end > size:
            raise InputError(f"{name} is truncated: it ends before tensor {key}. Download it again.")
        tensors[key] = LazyTensor(shape, dtype, partial(map_elements, locate, data_start + begin, dtype))
    return tensors, metadata if isinstance(metadata, dict) else {}


def _parse_entry(entry: Any, key: str, name: str) -> tuple[tuple[int, ...], np.dtype, int, int]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if code not in DTYPES:
                raise InputError(f"Tensor {key} in {name} has the unsupported dtype {code}.")
            if end - begin == math.prod(shape) * DTYPES[code].itemsize:
                return tuple(shape), DTYPES[code], begin, end
    raise InputError(f"The header of {name} is damaged at tensor {key}. Download it again.")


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


def encode_header(
    tensors: Iterable[tuple[str, tuple[int, ...], np.dtype]], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """The bytes that open a file of these tensors, in this order, and the file offset of each."""
    entries: dict[str, Any] = {}
    end = 0
    for name, shape, dtype in tensors:
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _DTYPE_CODES[dtype], "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
