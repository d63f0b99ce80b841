"""Turn planned tensors into their stored bytes, a few rows at a time."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.quantized import Packed
from mlx_assay.convert.plan import PlannedTensor
from mlx_assay.convert.write.qat import quantize_on_grid
from mlx_assay.errors import InputError
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.quantize.rtn import NotFinite, check_finite, quantize
from mlx_assay.quantize.width import Width

# Large enough to hide Python's cost, and small enough that a piece's output is hashed from the CPU's cache.
PIECE_ELEMENTS = 1 << 21


class Piece(NamedTuple):
    """Rows `[start, stop)` of a tensor seen as `[rows, last axis]`."""

    tensor: PlannedTensor
    start: int
    stop: int

    def scaled(self, total: int) -> tuple[int, int]:
        """This piece's `[start, stop)` in another unit, such as bytes, of which the tensor has `total`."""
        return total * self.start // _rows(self.tensor), total * self.stop // _rows(self.tensor)

    @property
    def is_last(self) -> bool:
        return self.stop == _rows(self.tensor)


def _rows(tensor: PlannedTensor) -> int:
    return tensor.size // tensor.shape[-1] if tensor.shape and tensor.size else 1


def pieces(tensor: PlannedTensor) -> Iterator[Piece]:
    rows = _rows(tensor)
    step = max(1, PIECE_ELEMENTS * rows // max(tensor.size, 1))
    return (Piece(tensor, start, min(start + step, rows)) for start in range(0, rows, step))


def encode(piece: Piece, weights: Mapping[str, LazyTensor]) -> list[np.ndarray]:
    """One array for each of `piece.tensor.stored`.

    A weight that comes with its scales was quantized by another method, and is copied.
    """
    tensor = piece.tensor
    if tensor.width and all(part.name in weights for part in tensor.stored):
        ready = [(weights[part.name], part.dtype) for part in tensor.stored]
        return [part.read_flat(*piece.scaled(part.size)).astype(dtype, copy=False) for part, dtype in ready]
    weight = weights[tensor.name]
    if isinstance(weight, MappedTensor) and weight.packed and keeps_codes(weight.packed, tensor.width):
        return _repacked(piece, weight.packed)
    source = weight.read_flat(*piece.scaled(tensor.size))
    with np.errstate(over="ignore", invalid="ignore"):
        values = source.astype(tensor.dtype, copy=False)
        try:
            if tensor.width:
                rounding = quantize_on_grid if tensor.keeps_grid else quantize
                return rounding(values.reshape(-1, tensor.shape[-1]), tensor.width)
            # Gemma 4 clips by bounds that are infinite until they are trained.
            is_open_bound = (
                not tensor.shape and tensor.name.endswith(("_min", "_max")) and np.isinf(source).all()
            )
            if weight.is_float and not is_open_bound:
                check_finite(values)
        except NotFinite as error:
            raise _refusal(tensor, source) from error
    return [values]


def keeps_codes(packed: Packed, width: Width | None) -> bool:
    """Whether a quantized source can be stored at this width with no second rounding."""
    if width is None or not packed.parts:
        return False
    return (width.bits, width.mode) == (
        packed.bits,
        packed.mode,
    ) and packed.group_size % width.group_size == 0


def _repacked(piece: Piece, packed: Packed) -> list[np.ndarray]:
    """Copy the source's codes. A smaller group repeats the scale and bias of the group that contains it."""
    parts = []
    for part, stored in zip(packed.parts, piece.tensor.stored, strict=True):
        source = part.read_rows(piece.start, piece.stop)
        with np.errstate(over="ignore", invalid="ignore"):
            values = source.astype(stored.dtype, copy=False)
            is_nan_scale = packed.mode.startswith("mx") and part.dtype == np.uint8 and (source == 0xFF).any()
            if is_nan_scale or (part.is_float and not np.isfinite(values).all()):
                raise _refusal(piece.tensor, np.array(np.nan) if is_nan_scale else source)
        repeats = stored.shape[-1] // part.shape[-1]
        parts.append(values if repeats == 1 else np.repeat(values, repeats, axis=1))
    return parts


def _refusal(tensor: PlannedTensor, source: np.ndarray) -> InputError:
    name = tensor.sources[0] if len(tensor.sources) == 1 else tensor.name
    if np.isfinite(source).all():
        return InputError(
            f"Tensor {name} has a value past the range of {tensor.dtype}. "
            "Use --dtype float32, which holds every value of the source."
        )
    return InputError(f"Tensor {name} holds NaN or infinity. Download or export the checkpoint again.")
