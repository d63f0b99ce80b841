"""PyTorch's `.bin` files. Its restricted unpickler finds where each tensor lies, and reads none of them."""

import io
import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from mlx_assay.checkpoint.formats.mapped import MAX_AXES, MAX_AXIS_LENGTH, stored_tensor
from mlx_assay.checkpoint.formats.safetensors import DTYPES, read_weights_start
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import MAX_TEXT_BYTES
from mlx_assay.errors import InputError
from mlx_assay.upstream.torch_storage import checkpoint_offset

_DTYPES = {f"torch.{dtype.name}": dtype for dtype in DTYPES.values()}
_STATE_KEYS = ("state_dict", "model_state_dict", "module", "model")
_ZIP_HEADER_BYTES = 30
_LEGACY_COUNT_BYTES = 8

Locate = Callable[[Any], int]
"""From a storage to its offset in the file."""


def read_pickled(source: Source, name: str) -> dict[str, LazyTensor]:
    """The tensors of one file. Its data is neither read nor downloaded."""
    import torch

    load = _load_zip if read_weights_start(source, name).startswith(b"PK") else _load_legacy
    damaged = InputError(f"{name} is truncated or is not a PyTorch state dict. Download it again.")
    try:
        with warnings.catch_warnings(action="ignore"):
            state, locate = load(io.BufferedReader(_SourceFile(source, name)))
    except InputError:
        raise
    # The unpickler and the zip reader raise a dozen kinds of error on a damaged file.
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{name} holds code ({code[1]}), which is never run. Get a safetensors copy of the model."
            ) from error
        raise damaged from error
    if not isinstance(state, dict):
        raise damaged
    # Lightning, DeepSpeed and others save the weights beside the rest of a run's state.
    state = next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), dict)), state)
    tensors = {str(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}
    try:
        return {
            key: _lazy(source, name, value, locate(value.untyped_storage())) for key, value in tensors.items()
        }
    # PyTorch raises RuntimeError for a tensor that has no storage, such as a sparse one.
    except (ValueError, RuntimeError, struct.error) as error:
        raise damaged from error


def _load_zip(file: io.BufferedReader) -> tuple[Any, Locate]:
    import torch

    records = zipfile.ZipFile(file).infolist()
    if any(record.compress_type != zipfile.ZIP_STORED for record in records):
        raise InputError(f"{file.name} was zipped again, and cannot be mapped. Save it with torch.save.")
    if any(record.filename.endswith(".pkl") and record.file_size > MAX_TEXT_BYTES for record in records):
        raise InputError(f"The pickle in {file.name} is past the limit of 100 MB. Download it again.")
    file.seek(0)
    state = torch.load(file, map_location="meta", weights_only=True)
    by_header = sorted(records, key=lambda record: record.header_offset)
    headers = np.array([record.header_offset for record in by_header])

    def locate(storage: Any) -> int:
        # PyTorch computes the offset without reading, so it is checked against the archive's directory.
        if (offset := checkpoint_offset(storage)) is None:
            raise ValueError("a storage is not in the file")
        record = by_header[int(np.searchsorted(headers, offset)) - 1]
        file.seek(record.header_offset + _ZIP_HEADER_BYTES - 4)
        start = record.header_offset + _ZIP_HEADER_BYTES + sum(struct.unpack("<HH", file.read(4)))
        if (start, record.file_size) != (offset, storage.nbytes()):
            raise ValueError("a storage is out of place")
        return offset

    return state, locate


def _load_legacy(file: io.BufferedReader) -> tuple[Any, Locate]:
    """Before PyTorch 1.6: five pickles, the last of which lists the storages in their order."""
    import torch

    storages: list[Any] = []

    def record(storage: Any, _location: str) -> Any:
        storages.append(storage)
        return storage

    # The storages are reserved and never touched, so they take no memory.
    with torch.serialization.skip_data():
        state = torch.load(file, map_location=record, weights_only=True)
    file.seek(0)
    *_, mentioned, stored = (
        [value for _, value, _ in pickletools.genops(file) if isinstance(value, str)] for _ in range(5)
    )
    keys = set(stored)
    by_key = dict(zip(dict.fromkeys(key for key in mentioned if key in keys), storages, strict=True))
    offsets, end = {}, file.tell()
    for key in stored:
        offsets[by_key[key].data_ptr()] = end + _LEGACY_COUNT_BYTES
        end += _LEGACY_COUNT_BYTES + by_key[key].nbytes()
    if end != file.seek(0, io.SEEK_END):
        raise ValueError("the storages do not fill the file")

    def locate(storage: Any) -> int:
        if storage.data_ptr() not in offsets:
            raise ValueError("a storage is not in the file")
        return offsets[storage.data_ptr()]

    return state, locate


def _lazy(source: Source, name: str, tensor: Any, storage_offset: int) -> LazyTensor:
    if str(tensor.dtype) not in _DTYPES:
        raise ValueError(f"a tensor has the dtype {tensor.dtype}")
    shape, strides, dtype = tuple(tensor.shape), tensor.stride(), _DTYPES[str(tensor.dtype)]
    skipped = tensor.storage_offset() * dtype.itemsize
    reach = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    fits = not tensor.numel() or skipped + reach * dtype.itemsize <= tensor.untyped_storage().nbytes()
    if not fits or len(shape) > MAX_AXES or max(shape, default=0) > MAX_AXIS_LENGTH:
        raise ValueError("a tensor is larger than its storage")
    if tensor.is_contiguous():
        return stored_tensor(source, name, storage_offset + skipped, shape, dtype)
    storage = stored_tensor(source, name, storage_offset + skipped, (reach,), dtype)
    byte_strides = [stride * dtype.itemsize for stride in strides]

    def rows(start: int, stop: int) -> np.ndarray:
        view = np.ndarray(shape, dtype, storage.read().view(np.uint8), strides=byte_strides)
        return view[np.unravel_index(np.arange(start, stop), shape[:-1])] if len(shape) > 1 else view.copy()

    return LazyTensor.by_rows(shape, dtype, rows)


class _SourceFile(io.RawIOBase):
    """A file that may not be downloaded, for readers that seek."""

    def __init__(self, source: Source, name: str) -> None:
        self._source, self.name, self._position = source, name, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.files[self.name])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(self.name, self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
