"""Round one group of columns: choose each row's scale, bias and codes together.

Arrays are `[stack, group size, grids, rows]`, or have 1 for an axis that they do not vary along.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# How far each end of a group's range may move in, in steps of its grid. Every pair is tried.
CLIPS = (-0.2, 0.15, 0.5, 0.9)
# The grids that round best without feedback are tried with it.
FINALISTS = 4
_INNER_COLUMNS = 16


class Grids(NamedTuple):
    scales: Tensor
    biases: Tensor
    losses: Tensor


def round_group(
    weights: Tensor, shares: Tensor, costs: Tensor, top_code: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes `[stack, group size, rows]`, and scales and biases `[stack, 1, rows]` that `dtype` holds exactly.

    The weights are shaped as the codes. `shares` and `costs` are the group's part of a `Feedback`.
    """
    weights, roots = weights[:, :, None], costs.sqrt()
    codes = _places(weights, *_ranges(weights, top_code)).round_().clamp_(0, top_code)
    grids = _fit(codes, weights, roots.diag_embed(), dtype)
    best = grids.losses.topk(min(FINALISTS, codes.shape[2]), 2, largest=False).indices
    places = _places(weights, grids.scales.gather(2, best), grids.biases.gather(2, best))
    codes = _round_columns(places, shares, top_code)
    grids = _fit(codes, weights, roots[..., None] * shares.mT, dtype)
    best = grids.losses.min(2, keepdim=True).indices
    codes = codes.gather(2, best.expand_as(weights))
    return codes[:, :, 0], grids.scales.gather(2, best)[:, :, 0], grids.biases.gather(2, best)[:, :, 0]


def _ranges(weights: Tensor, top_code: int) -> tuple[Tensor, Tensor]:
    """The scales and biases to start from."""
    low, high = weights.amin(1, keepdim=True), weights.amax(1, keepdim=True)
    clips = weights.new_tensor(CLIPS) / max(top_code, 5)
    below, above = torch.cartesian_prod(clips, clips).T[..., None]
    return (high - low) * ((1 - below - above) / top_code), torch.addcmul(low, below, high - low)


def _places(weights: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    """Where each weight lies on each grid, in steps. A group of equal weights has a scale of zero."""
    return (weights - biases).mul_(scales.reciprocal().nan_to_num_(posinf=0, neginf=0))


def _round_columns(places: Tensor, shares: Tensor, top_code: int) -> Tensor:
    """Round a column at a time, and let the later columns make up for each error."""
    wanted = shares.mT @ places.flatten(2)
    codes = torch.empty_like(wanted)
    columns = zip(wanted.split(1, 1), codes.split(1, 1), strict=True)
    for start in range(0, codes.shape[1], _INNER_COLUMNS):
        now = slice(start, start + _INNER_COLUMNS)
        block = wanted[:, now]
        block -= shares[:, :start, now].mT @ codes[:, :start]
        for share in shares[:, now, now].triu(1)[..., None].unbind(1):
            place, code = next(columns)
            block.addcmul_(share, torch.round(place, out=code).clamp_(0, top_code), value=-1)
    return codes.view_as(places)


def _fit(codes: Tensor, weights: Tensor, metric: Tensor, dtype: torch.dtype) -> Grids:
    """The grid for these codes that leaves `metric @ errors` shortest, as `dtype` stores it."""

    def times(matrix: Tensor, values: Tensor) -> Tensor:
        return (matrix @ values.flatten(2)).unflatten(2, values.shape[2:])

    ones = metric.sum(2, keepdim=True)
    total = ones.square().sum(1, keepdim=True)
    mean = ones.mT @ metric / total
    centre = metric - ones @ mean
    # Measured from a member, a group of equal weights stays exact.
    origin = weights[:, :1]
    weights = weights - origin
    spread, wanted = times(centre, codes), times(centre, weights)
    slopes = (spread * wanted).sum(1, keepdim=True) / spread.square().sum(1, keepdim=True)
    scales = slopes.nan_to_num_(posinf=0, neginf=0).to(dtype).float()
    exact = origin + times(mean, weights) - scales * times(mean, codes)
    biases = exact.to(dtype).float()
    losses = spread.mul_(scales).sub_(wanted).square_().sum(1, keepdim=True)
    return Grids(scales, biases, losses + total[..., None] * (exact - biases).square())
