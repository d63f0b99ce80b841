"""A Plan is plain data: every output tensor, its sources, its width and its bytes."""

import math
from dataclasses import dataclass

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Role
from mlx_assay.quantize.width import Stored, Width


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    """Before quantization."""
    dtype: np.dtype
    """Of its values if it keeps floats, and otherwise of its scales and biases."""
    sources: tuple[str, ...]
    role: Role
    width: Width | None = None

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored(self) -> list[Stored]:
        if self.width is None:
            return [Stored(self.name, self.shape, self.dtype)]
        return self.width.stored(self.module, self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.stored)


@dataclass(frozen=True)
class Plan:
    config: Config
    """The folder's config.json."""
    tensors: tuple[PlannedTensor, ...]
    companions: tuple[str, ...]
    """Source files that are copied as they are."""
    notes: tuple[str, ...] = ()
    """What the user should know, such as a weight that no group size divides."""
    sensitivity: Config | None = None
    """What a budget measured, as the folder's sensitivity.json holds it."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        """Scales, biases and float tensors count."""
        return 8 * self.nbytes / self.parameters
