"""Choose each group's scale and bias."""

import torch
from torch import Tensor

# How far each end of a group's range may move in, in steps of its grid.
CLIPS = (0.25, 0.5, 0.85, 1.4)


def fit_grids(groups: Tensor, costs: Tensor, top_code: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scales and biases `[..., 1]` for `[..., group size]`, given what an error in each place costs.

    They are returned as `dtype` stores them, so that codes are chosen for the grid that will be used.
    """

    def error(low: Tensor, high: Tensor) -> Tensor:
        step = (high - low) / top_code
        places = (groups - low).mul_(reciprocal(step))
        misses = places.sub_(places.round().clamp_(0, top_code))
        return misses.square_().mul_(costs).sum(-1, keepdim=True) * step.square()

    ends = [groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)]
    step = (ends[1] - ends[0]) / max(top_code, 5)
    least = error(*ends)
    for side, inwards in enumerate((step, -step)):
        edge = ends[side]
        for clip in CLIPS:
            trial = ends.copy()
            trial[side] = edge + clip * inwards
            loss = error(*trial)
            ends[side] = torch.where(loss < least, trial[side], ends[side])
            least = torch.minimum(loss, least)
    scales = (ends[1] - ends[0]) / top_code
    codes = (groups - ends[0]).mul_(reciprocal(scales)).round_().clamp_(0, top_code)
    scales, biases = _least_squares(groups, codes, costs, scales)
    return scales.to(dtype).float(), biases.to(dtype).float()


def reciprocal(scales: Tensor) -> Tensor:
    """Zero for a group whose weights are all equal."""
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _least_squares(groups: Tensor, codes: Tensor, costs: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    shares = costs / costs.sum(-1, keepdim=True)
    mean_code, mean = (shares * codes).sum(-1, keepdim=True), (shares * groups).sum(-1, keepdim=True)
    weighted = (centred := codes - mean_code) * shares
    variance = (weighted * centred).sum(-1, keepdim=True)
    slope = (weighted * (groups - mean)).sum(-1, keepdim=True) / variance
    scales = torch.where(variance > 0.1, slope, scales)
    return scales, mean - scales * mean_code
