"""Second moments of a product's inputs, and of the gradients at its outputs."""

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.precision import narrowed
from mlx_assay.quantize.calibration.rounding import Feedback
from mlx_assay.quantize.calibration.target import slabs

# Output moments are kept for runs of at most this many rows, so that they are smaller than the weights.
MAX_CHUNK = 1024
# A few tokens have most of the gradient. Weighting by a root of it keeps the others in the sample.
GRADIENT_POWER = 0.5
INPUT_POWER = 0.0
OUTPUT_POWER = 0.5
# Each expert's sample is padded with this many tokens a dimension from all the experts.
PRIOR = 0.5
INPUT_DAMPING = (1.0, 0.01)
OUTPUT_DAMPING = (4.0, 0.1)
_TINY = 1e-30


class Moments:
    """`Σ v vᵀ` over tokens, for each expert: `[experts, chunks, size, size]`."""

    def __init__(self, sums: Tensor, counts: Tensor) -> None:
        self.sums, self.counts = sums, counts
        self._pooled: Tensor | None = None

    @classmethod
    def empty(cls, experts: int, chunks: int, size: int, device: torch.device) -> "Moments":
        return cls(torch.zeros(experts, chunks, size, size, device=device), torch.zeros(experts))

    @classmethod
    def of_outputs(cls, experts: int, rows: int, device: torch.device) -> "Moments":
        size = max(size for size in range(1, MAX_CHUNK + 1) if rows % size == 0)
        return cls.empty(experts, rows // size, size, device)

    def add(self, expert: int, vectors: Tensor) -> None:
        """`[tokens, chunks · size]`, multiplied in their own dtype."""
        for sums, chunk in zip(self.sums[expert], vectors.split(self.sums.shape[-1], 1), strict=True):
            sums += chunk.T @ chunk
        self.counts[expert] += len(vectors)

    def add_gradients(self, expert: int, gradients: Tensor, inputs: Tensor) -> None:
        """`[tokens, rows]`, and the inputs of the same tokens."""
        size = energy(gradients).sqrt()
        factors = (size * energy(inputs).sqrt()) ** OUTPUT_POWER / size
        self.add(expert, narrowed(gradients * factors[:, None]))

    def feedback(self, experts: slice, damping: tuple[float, float]) -> Feedback:
        """The moments that other text would give, as well as this sample tells them.

        The fewer tokens there are for each dimension, the less their correlations are trusted.
        """
        sums, counts = self.sums[experts].float(), self.counts[experts].cpu()
        size = sums.shape[-1]
        if len(self.sums) > 1:
            if self._pooled is None:
                self._pooled = self.sums.sum(0, dtype=torch.float32) / max(float(self.counts.sum()), 1)
            sums, counts = sums + PRIOR * size * self._pooled, counts + PRIOR * size
        else:
            sums = sums.clone()
        by_sample, floor = damping
        distrust = (by_sample * size / counts.clamp(min=1) + floor / 5).to(sums.device)
        diagonal = sums.diagonal(dim1=-2, dim2=-1)
        typical = diagonal.median(-1, keepdim=True).values + 1e-6 * diagonal.mean(-1, keepdim=True)
        diagonal += distrust[:, None, None] * diagonal + floor * typical + _TINY
        return Feedback.of(sums.flatten(0, 1))

    def slabs(self, rows: int) -> list[slice]:
        """Runs of experts to round together, given the rows that each has."""
        return slabs(len(self.sums), max(rows, self.sums.shape[-1]) * self.sums.shape[-1])


def energy(vectors: Tensor) -> Tensor:
    """The squared length of each row, kept above zero."""
    return torch.linalg.vector_norm(vectors, dim=-1).square() + _TINY


def token_weights(gradient_energy: Tensor, inputs: Tensor) -> Tensor:
    return gradient_energy**GRADIENT_POWER * energy(inputs) ** INPUT_POWER
