"""Round all of a weight at once, by the alternating direction method of multipliers (ADMM).

GPTQ never goes back to a column that it has rounded, so only the later ones can make up for an error. Here
every weight makes up for every other. Each step rounds a point, and then moves it towards the least loss near
what it was rounded to. A penalty on that move grows until the codes stand still.

The method is that of Lucas et al., "ADMM-Q" (arXiv 2605.11222), in Douglas and Rachford's form. This file
takes it to the loss of `gptq.py`, `tr(G ΔW H ΔWᵀ)`, and refits the grids on the way.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlx_assay.quantize.calibration.matmuls import narrowed
from mlx_assay.quantize.calibration.target import Rounded, slabs
from mlx_assay.quantize.gptq import Cholesky
from mlx_assay.quantize.grids import places_on
from mlx_assay.quantize.width import Width

# Penalties, as multiples of the loss's typical curvature. The codes settle between the first two, and a few
# more steps bring the last of them to rest.
_FIRST, _SETTLED, _LAST, _CLOSING_STEPS = 0.5, 4.0, 16.0, 6


class Spectrum(NamedTuple):
    """A damped Hessian as `S V Λ Vᵀ S`, with S diagonal and V orthogonal."""

    units: Tensor
    """S `[stack, n]`. In these units, one penalty suits every channel."""
    values: Tensor
    """Λ `[stack, n]`, whose geometric mean is 1."""
    vectors: Tensor
    """V `[stack, n, n]`"""

    @classmethod
    def of(cls, cholesky: Cholesky) -> "Spectrum":
        # MPS has no eigendecomposition.
        order, costs = cholesky.order.cpu(), cholesky.costs.cpu()
        factor = cholesky.shares.cpu() * costs.gather(1, order).sqrt()[:, None]
        factor = factor.gather(1, order.argsort()[..., None].expand_as(factor))
        # Halfway between a channel's cost alone and its cost once the others have made up for it.
        units = (torch.linalg.vector_norm(factor, dim=-1) * costs.sqrt()).sqrt()
        units *= (costs.sqrt() / units).log().mean(-1, keepdim=True).exp()
        factor /= units[..., None]
        values, vectors = torch.linalg.eigh(factor @ factor.mT)
        units /= units.amax(-1, keepdim=True)
        units, values, vectors = (
            part.to(cholesky.costs.device) for part in (units, values.clamp_(min=0), vectors.contiguous())
        )
        return cls(units, values, narrowed(vectors))

    def of_runs(self, stack: int, runs: slice) -> "Spectrum":
        """Of a G that has a matrix for each run of rows in each of `stack` weights."""
        return Spectrum(*(part.unflatten(0, (stack, -1))[:, runs].flatten(0, 1) for part in self))


class _Loss:
    """`tr(G ΔW H ΔWᵀ)`, in the basis where it is a weighted sum of squares."""

    def __init__(self, inputs: Spectrum, outputs: Spectrum | None) -> None:
        self.inputs, self._outputs = inputs, outputs
        self._units, self._curvatures = inputs.units[:, None], inputs.values[:, None]
        if outputs is not None:
            stack = len(inputs.units)
            self._units = outputs.units.reshape(stack, -1, 1) * self._units
            self._curvatures = outputs.values.reshape(stack, -1, 1) * self._curvatures
        self._curvatures = narrowed(self._curvatures)

    def of_rows(self, errors: Tensor) -> Tensor:
        """`[stack, rows, 1]`. Each row has the loss of all the rows that G ties it to."""
        losses = (self._turned(errors).float().square() * self._curvatures).sum(-1, keepdim=True)
        if self._outputs is None:
            return losses
        runs = losses.view_as(self._outputs.units)
        return runs.sum(-1, keepdim=True).expand_as(runs).reshape_as(losses)

    def least_near(self, errors: Tensor, penalty: float) -> Tensor:
        """The errors whose loss, with the penalty on their squared distance from these, is least."""
        turned = self._mixed(self._turned(errors).div_(self._curvatures / penalty + 1), back=True)
        return (turned @ self.inputs.vectors.mT) / self._units

    def _turned(self, errors: Tensor) -> Tensor:
        return self._mixed(narrowed(errors * self._units) @ self.inputs.vectors, back=False)

    def _mixed(self, rows: Tensor, *, back: bool) -> Tensor:
        if self._outputs is None:
            return rows
        vectors = self._outputs.vectors if back else self._outputs.vectors.mT
        return (vectors @ rows.view(*vectors.shape[:2], -1)).view_as(rows)


def refine(
    weights: Tensor,
    start: Rounded,
    inputs: Spectrum,
    outputs: Spectrum | None,
    width: Width,
    dtype: torch.dtype,
    steps: int,
) -> Rounded:
    """Round `[stack, rows, columns]` again, from the grids of `start`. Rows that gain nothing keep its codes.

    `outputs` has one matrix for each equal run of rows.
    """
    stack, rows, columns = weights.shape
    size, parts = outputs.units.shape[1] if outputs else 1, []
    # The runs do not affect each other, and a step holds many arrays as large as the weights that it takes.
    for runs in slabs(rows // size, stack * size * columns):
        now = slice(runs.start * size, runs.stop * size)
        loss = _Loss(inputs, outputs.of_runs(stack, runs) if outputs else None)
        given = Rounded(*(part[:, now] for part in start))
        parts.append(_refine_rows(weights[:, now], given, loss, width, dtype, steps))
    return Rounded(*(torch.cat(part, 1) for part in zip(*parts, strict=True)))


def _refine_rows(
    weights: Tensor, start: Rounded, loss: _Loss, width: Width, dtype: torch.dtype, steps: int
) -> Rounded:
    weights, top_code = weights.contiguous(), 2**width.bits - 1
    scales, biases = start.scales[..., None], start.biases[..., None]
    costs = loss.inputs.units.square().view(len(weights), 1, -1, width.group_size)
    costs = costs / costs.sum(-1, keepdim=True)
    point = weights.clone()
    groups = point.unflatten(-1, (-1, width.group_size))
    closing = np.geomspace(_SETTLED, _LAST, _CLOSING_STEPS)
    for penalty in (*np.geomspace(_FIRST, _SETTLED, steps), *closing):
        codes = places_on(groups, scales, biases).round_().clamp_(0, top_code)
        # At every step. A rarer, larger move of the grids sets the steepest directions swinging.
        scales, biases = _fitted(codes, groups, costs, scales, dtype)
        errors = torch.addcmul(biases, codes, scales).flatten(-2).sub_(weights)
        reflected = torch.sub(weights, point).add_(errors, alpha=2)
        point.add_(loss.least_near(reflected, float(penalty))).sub_(errors)
    found = Rounded(codes.flatten(-2).to(torch.uint8), scales[..., 0], biases[..., 0])
    is_better = loss.of_rows(errors) < loss.of_rows(start.values() - weights)
    return Rounded(*(torch.where(is_better, new, old) for new, old in zip(found, start, strict=True)))


def _fitted(
    codes: Tensor, groups: Tensor, costs: Tensor, scales: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Scales and biases by least squares, as `dtype` stores them. `costs` sum to 1 in each group."""
    code_means, means = ((part * costs).sum(-1, keepdim=True) for part in (codes, groups))
    spread = codes - code_means
    weighted = spread * costs
    variances = (weighted * spread).sum(-1, keepdim=True)
    slopes = (weighted * (groups - means)).sum(-1, keepdim=True) / variances
    # Codes that are all alike, or nearly, do not tell the scale.
    scales = torch.where(variances > 1e-3, slopes, scales).to(dtype).float()
    return scales, (means - scales * code_means).to(dtype).float()
