"""Lay a Plan out in weight files. Every byte's place is known before any is written."""

from dataclasses import dataclass

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.safetensors import encode_header
from mlx_assay.convert.plan import Plan, PlannedTensor

MAX_SHARD_BYTES = 5 << 30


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


def lay_out(plan: Plan) -> list[Shard]:
    groups: list[list[PlannedTensor]] = [[]]
    filled = 0
    for tensor in plan.tensors:
        if filled and filled + tensor.nbytes > MAX_SHARD_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(tensor)
        filled += tensor.nbytes
    shards = []
    for number, tensors in enumerate(groups, 1):
        suffix = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
        stored = (part for tensor in tensors for part in tensor.stored)
        shards.append(
            Shard(f"model{suffix}.safetensors", tuple(tensors), *encode_header(stored, {"format": "mlx"}))
        )
    return shards


def shard_index(plan: Plan, shards: list[Shard]) -> Config:
    return {
        "metadata": {"total_size": plan.nbytes, "total_parameters": plan.parameters},
        "weight_map": {name: shard.name for shard in shards for name in shard.offsets},
    }
