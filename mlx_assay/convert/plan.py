"""A Plan is plain data: every output tensor, its sources, its width and its bytes."""

import math
from dataclasses import dataclass

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.formats.safetensors import encode_header
from mlx_assay.models.family import Role
from mlx_assay.quantize.width import TensorSpec, Width
from mlx_assay.transforms import Transform

MAX_SHARD_BYTES = 5 << 30


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    """The shape before quantization."""
    dtype: np.dtype
    """The dtype of a float tensor's values, or of a quantized tensor's scales and biases."""
    sources: tuple[str, ...]
    role: Role
    width: Width | None = None
    keeps_grid: bool = False
    """Whether its floats lie on a grid that the width holds, which then takes the place of plain rounding."""

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored(self) -> list[TensorSpec]:
        if self.width is None:
            return [TensorSpec(self.name, self.shape, self.dtype)]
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
    transforms: tuple[Transform, ...] = ()
    """The changes to the source's config and tensors, in order. `config` and `tensors` show the result."""
    draft: "Plan | None" = None
    """The multi-token prediction head, which is a folder of its own inside this one."""
    weights_file: str | None = None
    """The one file that holds every tensor, in place of shards."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        """The average over the whole model, including scales, biases and float tensors."""
        return 8 * self.nbytes / self.parameters


@dataclass(frozen=True)
class Shard:
    name: str
    tensors: tuple[PlannedTensor, ...]
    header: bytes
    offsets: dict[str, int]
    """Where each stored tensor starts in the file."""

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors)


def file_bytes(plan: Plan) -> int:
    """Of all the weight files, with their headers."""
    return sum(shard.nbytes for shard in lay_out(plan))


def lay_out(plan: Plan) -> list[Shard]:
    groups: list[list[PlannedTensor]] = [[]]
    filled = 0
    for tensor in plan.tensors:
        if filled and filled + tensor.nbytes > MAX_SHARD_BYTES and not plan.weights_file:
            groups.append([])
            filled = 0
        groups[-1].append(tensor)
        filled += tensor.nbytes
    shards = []
    for number, tensors in enumerate(groups, 1):
        suffix = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
        stored = (part for tensor in tensors for part in tensor.stored)
        shards.append(
            Shard(
                plan.weights_file or f"model{suffix}.safetensors",
                tuple(tensors),
                *encode_header(stored, {"format": "mlx"}),
            )
        )
    return shards


def shard_index(plan: Plan, shards: list[Shard]) -> Config:
    return {
        "metadata": {"total_size": plan.nbytes, "total_parameters": plan.parameters},
        "weight_map": {name: shard.name for shard in shards for name in shard.offsets},
    }
