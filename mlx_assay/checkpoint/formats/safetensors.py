"""The safetensors layout.

The safetensors package reads whole tensors and writes from memory. Streaming needs byte offsets, to map
part of a tensor and to write a header before its data exists.
"""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mlx_assay.checkpoint.formats.mapped import MAX_AXES, MAX_AXIS_LENGTH, stored_tensor
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import LFS_POINTER, MAX_TEXT_BYTES, parse_object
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
_LENGTH_BYTES = 8
# Most headers fit, and so take one request to the Hub.
_FIRST_READ = 1 << 16


class _Entry(NamedTuple):
    begin: int
    end: int
    shape: tuple[int, ...]
    dtype: np.dtype


def read_weights_start(source: Source, name: str) -> bytes:
    """The first bytes of a weight file, unless they show that it is something else."""
    start = source.read(name, 0, _FIRST_READ)
    if start.startswith(LFS_POINTER.encode()):
        raise InputError(f"{name} is a Git LFS pointer, not weights. Run `git lfs pull` in {source.id}.")
    if start.startswith(b"GGUF"):
        raise InputError(f"{name} is a GGUF file. Convert the Hugging Face model that it was made from.")
    return start


def read_header(source: Source, name: str) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The tensors and the metadata of one file. Its data is neither read nor downloaded."""
    start = read_weights_start(source, name)
    size = source.files[name]
    data_start = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
    if data_start > size:
        raise InputError(f"{name} is truncated or is not a safetensors file. Download it again.")
    if data_start > MAX_TEXT_BYTES:
        raise InputError(f"The header of {name} is past the limit of 100 MB. Download it again.")
    if data_start > len(start):
        start += source.read(name, len(start), data_start)
    text = start[_LENGTH_BYTES:data_start].decode(errors="replace")
    header = parse_object(text, f"The header of {name}")
    metadata = header.pop("__metadata__", None)
    entries = {key: _parse_entry(entry, key, name) for key, entry in header.items()}
    covered = 0
    for key in sorted(entries, key=lambda key: entries[key][:2]):
        if entries[key].begin != covered:
            raise _damaged(name, key)
        covered = entries[key].end
        if data_start + covered > size:
            raise InputError(f"{name} is truncated: it ends before tensor {key}. Download it again.")
    if data_start + covered != size:
        raise InputError(f"{name} is longer than its header says. Download it again.")
    tensors = {
        key: stored_tensor(source, name, data_start + begin, shape, dtype)
        for key, (begin, _, shape, dtype) in entries.items()
    }
    return tensors, metadata if isinstance(metadata, dict) else {}


def _parse_entry(entry: Any, key: str, name: str) -> _Entry:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if len(
            shape
        ) <= MAX_AXES and all(type(length) is int and 0 <= length <= MAX_AXIS_LENGTH for length in shape):
            if code not in DTYPES:
                raise InputError(f"Tensor {key} in {name} has the dtype {code}. Export it as BF16.")
            if end - begin == math.prod(shape) * DTYPES[code].itemsize:
                return _Entry(begin, end, tuple(shape), DTYPES[code])
    raise _damaged(name, key)


def _damaged(name: str, key: str) -> InputError:
    return InputError(f"The header of {name} is damaged at tensor {key}. Download it again.")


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
