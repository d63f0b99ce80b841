"""Accumulate a layer's Hessian over the calibration text, damp it, and take its Cholesky factor.

The Hessian of a linear layer's squared error is the second moment of its inputs (GPTQ, arXiv 2210.17323).
Here the damping grows as the sample shrinks, which matters for experts that see few tokens.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.matmuls import add_product
from mlx_assay.quantize.calibration.target import slabs
from mlx_assay.quantize.gptq import Cholesky

# G is kept in blocks of at most this many rows, so that it is smaller than the weight.
MAX_CHUNK = 1024
# Each expert's sample is padded with this many tokens a dimension from all the experts.
_PRIOR = 0.5
# On a CPU, a symmetric product is taken in up to this many panels of at least this many rows.
_PANELS, _PANEL_ROWS = 8, 128
_TINY = 1e-30


class Damping(NamedTuple):
    """What is added to a Hessian's diagonal, so that a fit to one text holds for others."""

    sampling: float
    """A multiple of the entry, scaled by dimensions / tokens. A small sample's correlations are noise."""
    own: float
    """A fixed multiple of the entry."""
    typical: float
    """A multiple of the median entry. A channel that is quiet in this text may not be in another."""
    mean: float = 0
    """A multiple of the mean entry, for a matrix most of whose entries are nearly zero."""


INPUT_DAMPING = Damping(2.0, 0.02, 0.1)
OUTPUT_DAMPING = Damping(4.0, 0.02, 0.1)
TABLE_DAMPING = Damping(0.3, 0.002, 0.01)


class Hessian:
    """`Σ v vᵀ` over tokens, for each expert: `[experts, chunks, size, size]`.

    Over a layer's inputs this is GPTQ's Hessian H. Over the gradients at its outputs it is the Fisher
    factor G, which is block-diagonal, with one block for each chunk of rows.

    The matrices are symmetric, and only their upper triangles are kept up.
    """

    def __init__(self, sums: Tensor, counts: Tensor) -> None:
        self.sums, self.counts = sums, counts
        self._pooled: Tensor | None = None

    @classmethod
    def empty(cls, experts: int, chunks: int, size: int, device: torch.device) -> "Hessian":
        return cls(torch.zeros(experts, chunks, size, size, device=device), torch.zeros(experts))

    @classmethod
    def for_outputs(cls, experts: int, rows: int, device: torch.device) -> "Hessian":
        size = max(size for size in range(1, MAX_CHUNK + 1) if rows % size == 0)
        return cls.empty(experts, rows // size, size, device)

    def add(self, expert: int, vectors: Tensor) -> None:
        """`[tokens, chunks · size]`, multiplied in their own dtype."""
        size = self.sums.shape[-1]
        step = max(_PANEL_ROWS, -(-size // _PANELS)) if vectors.is_cpu else size
        for sums, chunk in zip(self.sums[expert], vectors.split(size, 1), strict=True):
            for start in range(0, size, step):
                add_product(
                    sums[start : start + step, start:], chunk[:, start : start + step], chunk[:, start:]
                )
        self.counts[expert] += len(vectors)

    def damped(self, experts: slice, damping: Damping) -> Tensor:
        """These experts' whole matrices. Each expert is shrunk towards the mean of all."""
        sums, counts = self.sums[experts], self.counts[experts].cpu()
        size = sums.shape[-1]
        if len(self.sums) > 1:
            if self._pooled is None:
                self._pooled = self.sums.sum(0) / max(float(self.counts.sum()), 1)
            sums, counts = sums.add(self._pooled, alpha=_PRIOR * size), counts + _PRIOR * size
        sums = sums.triu()
        sums += sums.triu(1).mT
        distrust = (damping.sampling * size / counts.clamp(min=1) + damping.own).to(sums.device)
        diagonal = sums.diagonal(dim1=-2, dim2=-1)
        typical = diagonal.median(-1, keepdim=True).values + 1e-6 * diagonal.mean(-1, keepdim=True)
        diagonal += damping.mean * diagonal.mean(-1, keepdim=True)
        diagonal += distrust[:, None, None] * diagonal + damping.typical * typical + _TINY
        return sums

    def cholesky(self, experts: slice, damping: Damping, group_size: int = 1) -> Cholesky:
        sums = self.damped(experts, damping)
        diagonal = sums.diagonal(dim1=-2, dim2=-1)
        # Products that were rounded to bfloat16 can leave a sum just short of positive definite.
        for growth in (0.02, 0.1, 0.5, 2):
            with suppress(torch.linalg.LinAlgError):
                return Cholesky.of(sums.flatten(0, 1), group_size)
            diagonal *= 1 + growth
        raise InputError("The source's activations overflow on this text. Quantize it with --bits alone.")

    def slabs(self, rows: int) -> list[slice]:
        """Runs of experts to round together, given the rows that each has."""
        return slabs(len(self.sums), max(rows, self.sums.shape[-1]) * self.sums.shape[-1])
