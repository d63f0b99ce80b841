"""What every quantized layout comes down to: `weight = (code - zero) · scale`, with scales by block."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.errors import InputError

Rows = Callable[[int, int], np.ndarray]
"""Rows `[start, stop)` of something that has one row for each row of a weight."""

_MLX_BITS = (2, 3, 4, 5, 6, 8)
_MLX_GROUPS = (128, 64, 32)
_MX_GROUP = 32
# Decoding takes several float32 copies of what it works on.
_BLOCK_ELEMENTS = 1 << 18
UINT8, UINT32 = np.dtype("uint8"), np.dtype("uint32")
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


class Packed(NamedTuple):
    """A weight as MLX stores it, with the codes that its source has."""

    bits: int
    group_size: int
    mode: str
    parts: tuple[LazyTensor, ...]
    """The words, the scales and, if affine, the biases. Empty once an adapter has changed the weight."""
    decoded: LazyTensor
    """The floats that they stand for. A checkpoint with another tensor in its place has changed it."""


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]
    bits: int
    words: Rows
    """`[rows, bytes]`: the codes as one little-endian stream of bits a row, which is MLX's packing."""
    scales: Rows
    """`[rows, groups]`"""
    scale_dtype: np.dtype
    group_size: int
    zeros: Rows | None = None
    """`[rows, groups]`, where the codes are integers."""
    code_dtype: np.dtype | None = None
    """The dtype of the codes, if they are small floats."""
    group_of_column: LazyTensor | None = None
    """`[columns]`: each column's group, if groups are scattered, as with GPTQ's act-order."""
    input_factors: Callable[[], np.ndarray] | None = None
    """`[columns]`: what the maker's layer multiplies its inputs by. Decoding folds it into the weight."""

    def checked(self, check: Callable[[], None]) -> "Grid":
        """The grid, with a check that runs when the weights are read. It tests what planning assumed."""

        def words(start: int, stop: int) -> np.ndarray:
            check()
            return self.words(start, stop)

        return replace(self, words=words)

    def with_input_scales(self, scales: LazyTensor, name: str, *, divides: bool) -> "Grid":
        require_fit(scales.is_float and scales.shape == self.shape[-1:], name)
        return replace(self, input_factors=lambda: scales.read().astype(np.float32) ** (-1 if divides else 1))

    def decode(self, dtype: np.dtype) -> LazyTensor:
        columns = self.shape[-1]
        step = max(1, _BLOCK_ELEMENTS // columns)

        def rows(start: int, stop: int) -> np.ndarray:
            values = np.empty((stop - start, columns), dtype)
            # NaN and overflow are refused where the weights are written, with the tensor's name.
            with np.errstate(all="ignore"):
                for first in range(start, stop, step):
                    last = min(first + step, stop)
                    values[first - start : last - start] = self._values(first, last)
            return values

        return LazyTensor.by_rows(self.shape, dtype, rows)

    def _values(self, start: int, stop: int) -> np.ndarray:
        codes = unpack(self.words(start, stop), self.bits)[:, : self.shape[-1]]
        if self.code_dtype is None:
            values = codes.astype(np.float32)
        else:
            values = np.arange(1 << self.bits, dtype=UINT8).view(self.code_dtype).astype(np.float32)[codes]
        if self.zeros:
            values -= self._by_column(self.zeros(start, stop))
        values *= self._by_column(self.scales(start, stop))
        if self.input_factors:
            values *= self.input_factors()
        return values

    def _by_column(self, by_group: np.ndarray) -> np.ndarray:
        by_group = by_group.astype(np.float32)
        if self.group_of_column:
            return by_group[:, self.group_of_column.read()]
        return np.repeat(by_group, self.group_size, axis=1)[:, : self.shape[-1]]

    def packed(self, decoded: LazyTensor) -> Packed | None:
        """None where MLX has no format with this grid. A larger group becomes several equal ones."""
        *outer, columns = self.shape
        common = columns if self.group_size >= columns else math.gcd(columns, self.group_size)
        is_affine = self.code_dtype is None
        is_mx = self.scale_dtype == E8M0 and self.code_dtype != ml_dtypes.float8_e5m2
        sizes = _MLX_GROUPS if is_affine else (_MX_GROUP,) if is_mx else ()
        group_size = next((size for size in sizes if common % size == 0), None)
        if group_size is None or self.bits not in _MLX_BITS or self.group_of_column or self.input_factors:
            return None
        groups = np.arange(0, columns, group_size) // self.group_size

        def part(length: int, dtype: np.dtype, rows: Rows) -> LazyTensor:
            return LazyTensor.by_rows((*outer, length), dtype, rows)

        def scales(start: int, stop: int) -> np.ndarray:
            return self.scales(start, stop)[:, groups]

        def biases(start: int, stop: int) -> np.ndarray:
            zeros = self.zeros(start, stop)[:, groups] if self.zeros else 0
            return -scales(start, stop).astype(np.float32) * zeros

        words = part(columns * self.bits // 32, UINT32, lambda *rows: self.words(*rows).view(UINT32))
        if not is_affine:
            exponents = part(len(groups), UINT8, lambda *rows: scales(*rows).view(UINT8))
            return Packed(self.bits, group_size, f"mxfp{self.bits}", (words, exponents), decoded)
        affine = part(len(groups), self.scale_dtype, scales), part(len(groups), np.dtype("float32"), biases)
        return Packed(self.bits, group_size, "affine", (words, *affine), decoded)


def as_bytes(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(UINT8)


def unpack(stream: np.ndarray, bits: int) -> np.ndarray:
    """`[rows, bytes]` to `[rows, codes]`."""
    if bits == 8:
        return stream
    if 8 % bits == 0:
        fields = [stream >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(stream), -1)
    spread = np.unpackbits(stream, axis=1, bitorder="little")
    spread = spread[:, : spread.shape[1] // bits * bits].reshape(len(stream), -1, bits)
    return np.packbits(spread, axis=-1, bitorder="little")[..., 0]


class Undecoded:
    """The tensors that are not decoded yet. A layout takes the ones that make up each weight."""

    def __init__(self, tensors: dict[str, LazyTensor]) -> None:
        self.tensors = dict(tensors)

    def take(self, name: str) -> LazyTensor:
        if name not in self.tensors:
            raise InputError(f"The checkpoint lacks the tensor {name}. Download it again.")
        return self.tensors.pop(name)


def require_fit(fits: object, name: str) -> None:
    if not fits:
        raise InputError(
            f"The shape or dtype of {name} does not fit its quantization_config. Download the model again."
        )
