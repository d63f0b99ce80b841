"""How one weight is stored: its bits, its group size and its mode."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlx_assay.errors import InputError

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)
DEFAULT_GROUP = 64
# Each of these modes allows one (bits, group size).
FLOAT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}


class TensorSpec(NamedTuple):
    """One tensor in a weight file."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Width:
    bits: int
    group_size: int = DEFAULT_GROUP
    mode: str = "affine"

    def __post_init__(self) -> None:
        if self.mode in FLOAT_MODES:
            if (self.bits, self.group_size) != FLOAT_MODES[self.mode]:
                bits, group_size = FLOAT_MODES[self.mode]
                raise InputError(f"{self.mode} has {bits} bits and groups of {group_size}. Leave both out.")
        elif self.mode != "affine":
            raise InputError(f"There is no mode {self.mode}. Choose affine, {', '.join(FLOAT_MODES)}.")
        elif self.bits not in AFFINE_BITS:
            raise InputError(f"MLX cannot store {self.bits} bits. Choose 2, 3, 4, 5, 6 or 8.")
        elif self.group_size not in AFFINE_GROUPS:
            raise InputError(f"MLX cannot store groups of {self.group_size}. Choose 32, 64 or 128.")

    def __str__(self) -> str:
        return f"{self.bits}/{self.group_size}" if self.mode == "affine" else self.mode

    def stored(self, module: str, shape: tuple[int, ...], dtype: np.dtype) -> list[TensorSpec]:
        """The codes, scales and (if affine) biases of a weight `[..., inputs]` in a model of this dtype."""
        *rows, inputs = shape
        codes = TensorSpec(f"{module}.weight", (*rows, inputs * self.bits // 32), np.dtype("uint32"))
        groups = (*rows, inputs // self.group_size)
        if self.mode != "affine":
            return [codes, TensorSpec(f"{module}.scales", groups, np.dtype("uint8"))]
        return [
            codes,
            TensorSpec(f"{module}.scales", groups, dtype),
            TensorSpec(f"{module}.biases", groups, dtype),
        ]
