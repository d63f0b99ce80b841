"""A folder's weights as its model's parameters, each decoded to float32 when it is asked for."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import Config, LazyTensor
from mlx_assay.checkpoint.arrays import to_mlx
from mlx_assay.checkpoint.tensor import BFLOAT16
from mlx_assay.errors import InputError
from mlx_assay.kernels import expand_packed
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.quantize.rtn import quantize
from mlx_assay.quantize.width import DEFAULT_GROUP, FLOAT_MODES, Width

_CHUNK_ELEMENTS = 1 << 21
_SUFFIXES = (".weight", ".scales", ".biases")


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    parts: tuple[LazyTensor, ...]
    """The floats alone, or else the codes, the scales and any biases."""
    width: Width | None = None

    @property
    def dtype(self) -> np.dtype | None:
        """The dtype of the floats or of the affine scales. None for mxfp4, mxfp8 and nvfp4."""
        return next((part.dtype for part in self.parts if part.is_float), None)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Ranges of rows, with the tensor seen as `[rows, last axis]`."""
        rows, step = math.prod(self.shape[:-1]), max(1, _CHUNK_ELEMENTS // max((1, *self.shape[-1:])))
        return ((start, min(start + step, rows)) for start in range(0, rows, step))

    def raw(self, start: int, stop: int) -> list[np.ndarray]:
        return [part.read_rows(start, stop) if part.shape else part.read()[None, None] for part in self.parts]

    def encode(self, rows: np.ndarray) -> list[np.ndarray]:
        """What plain rounding would store for these rows."""
        with np.errstate(over="ignore"):
            cast = rows.astype(self.dtype or rows.dtype, copy=False)
        return quantize(cast, self.width) if self.width else [cast]

    def decode(self, parts: list[np.ndarray], out: np.ndarray | None = None) -> np.ndarray:
        """Float32 `[rows, last axis]`. This is exact."""
        if out is None:
            out = np.empty((len(parts[0]), *(self.shape[-1:] or (1,))), np.float32)
        if not (width := self.width):
            out[:] = parts[0]
        elif width.mode == "affine":
            scales, biases = (part.astype(np.float32) for part in parts[1:])
            codes = np.require(parts[0], requirements=["C", "A"])
            expand_packed((codes, scales, biases), width.group_size, width.bits, out)
        else:
            out[:] = mx.dequantize(
                *map(to_mlx, parts), None, width.group_size, width.bits, width.mode, dtype=mx.float32
            )
        return out

    def floats(self) -> np.ndarray:
        return np.asarray(self.array())

    def array(self) -> mx.array:
        if not (self.width or self.dtype):
            return to_mlx(self.parts[0].read())
        # On a CPU it is filled in place: a second copy of an embedding would set the peak of memory.
        result = mx.empty(self.shape) if mx.default_device() == mx.cpu else np.empty(self.shape, np.float32)
        rows = np.asarray(result).reshape(math.prod(self.shape[:-1]), -1)
        for start, stop in self.chunks():
            self.decode(self.raw(start, stop), rows[start:stop])
        return result if isinstance(result, mx.array) else mx.array(result)


def as_parameter(tensor: LazyTensor) -> Parameter:
    return Parameter(tensor.shape, (tensor,))


def part_names(name: str, tensors: Mapping[str, LazyTensor]) -> list[str]:
    module = name.removesuffix(".weight")
    if module == name or f"{module}.scales" not in tensors:
        return [name]
    return [module + suffix for suffix in _SUFFIXES if module + suffix in tensors]


def stored_names(parameter: Parameter) -> set[str]:
    """The names in the folder's files, which a model's `sanitize` may have changed."""
    return {name for part in parameter.parts if isinstance(part, MappedTensor) for name in part.sources}


def stored_as(name: str, shape: tuple[int, ...], tensors: Mapping[str, LazyTensor]) -> Parameter | None:
    """None if the tensors cannot be a parameter of this shape at any width."""
    if name not in tensors:
        return None
    parts = tuple(tensors[part] for part in part_names(name, tensors))
    if len(parts) == 1:
        return Parameter(shape, parts) if parts[0].shape == shape else None
    if not (shape and parts[0].shape and parts[1].shape and parts[1].size):
        return None
    bits, group_size = parts[0].shape[-1] * 32 // shape[-1], shape[-1] // parts[1].shape[-1]
    modes = {sizes: mode for mode, sizes in FLOAT_MODES.items()}
    try:
        width = Width(bits, group_size, "affine" if parts[1].is_float else modes[bits, group_size])
    except (InputError, KeyError):
        return None
    wanted = width.stored("", shape, parts[1].dtype)
    fits = [part.shape for part in parts] == [part.shape for part in wanted] and parts[0].dtype == np.uint32
    return Parameter(shape, parts, width) if fits else None


def declared_width(config: Config, module: str, is_quantized: bool) -> tuple[Any, Any, Any] | None:
    """The bits, group size and mode that a runtime takes from the config. None stands for floats."""
    quantization = config.get("quantization")
    if not isinstance(quantization, dict):
        return None
    entry = quantization.get(module, is_quantized)
    if not entry:
        return None
    entry = entry if isinstance(entry, dict) else quantization
    mode = entry.get("mode") or "affine"
    bits, group_size = FLOAT_MODES.get(str(mode), (4, DEFAULT_GROUP))
    return entry.get("bits") or bits, entry.get("group_size") or group_size, mode


def model_dtype(parameters: Mapping[str, Parameter]) -> np.dtype:
    """The dtype that most parameters have, and that a runtime therefore computes in."""
    [(dtype, _)] = Counter(
        parameter.dtype for parameter in parameters.values() if parameter.dtype
    ).most_common(1)
    return dtype


def precision(parameter: Parameter) -> float:
    """The relative step between the stored floats or scales."""
    return float(ml_dtypes.finfo(parameter.dtype or BFLOAT16).eps)
