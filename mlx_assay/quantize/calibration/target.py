"""A weight to calibrate, as the MLX model lays it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.models.family import block_number
from mlx_assay.quantize.width import Width

_SLAB = 1 << 22


@dataclass(frozen=True)
class Target:
    name: str
    weight: LazyTensor
    """`[rows, columns]`, or `[experts, rows, columns]`."""
    width: Width | None
    """None if calibration leaves it as it is."""
    dtype: torch.dtype
    """Of its scales and biases."""
    is_router: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """`[experts, rows, columns]`. A plain matrix is one expert."""
        *experts, rows, columns = self.weight.shape
        return math.prod(experts), rows, columns

    def read_rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        """`[stop - start, columns]` in float32, counting rows through all the experts."""
        return torch.from_numpy(self.weight.read_rows(start, stop).astype(np.float32)).to(device)

    def read_chosen(self, chosen: Tensor) -> Tensor:
        """The rows at these rising indices, in float32 on their device."""
        indices, columns = chosen.cpu().numpy(), self.shape[2]
        runs = np.split(indices, np.flatnonzero(np.diff(indices * columns // _SLAB)) + 1)
        rows = [self.weight.read_rows(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs]
        return torch.from_numpy(np.concatenate(rows).astype(np.float32)).to(chosen.device)

    def read(self, experts: slice, device: torch.device) -> Tensor:
        """`[experts, rows, columns]` in float32."""
        _, rows, columns = self.shape
        return self.read_rows(experts.start * rows, experts.stop * rows, device).view(-1, rows, columns)


def in_layer(targets: Sequence[Target], layer: int | None) -> list[Target]:
    """The targets of one block or, for None, those outside the blocks."""
    return [target for target in targets if block_number(target.name) == layer]


def slabs(count: int, size: int) -> list[slice]:
    """Split `count` things of `size` elements each into runs whose temporaries stay small."""
    step = max(1, _SLAB // size)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class Rounded(NamedTuple):
    codes: Tensor
    """`[stack, rows, columns]`, uint8."""
    scales: Tensor
    """`[stack, rows, groups]`, as are the biases."""
    biases: Tensor

    def values(self) -> Tensor:
        groups = self.codes.unflatten(-1, (self.scales.shape[-1], -1)).float()
        return torch.addcmul(self.biases[..., None], groups, self.scales[..., None]).flatten(-2)
