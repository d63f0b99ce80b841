"""Choose a group's grid: the scale and bias on which GPTQ's rounding of it loses least.

Many clipping ranges are rounded with no feedback, and each is refitted by least squares. The best of them are
rounded with feedback and refitted again. `_grids.c` does the same on a CPU, many times faster.

Arrays are `[stack, group size, grids, rows]`, with 1 for an axis that they do not vary along.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlx_assay.kernels import load_kernel
from mlx_assay.quantize.calibration.effort import Effort

# How far each end of a group's range may move in, in steps of its grid.
_LEAST_CLIP, _MOST_CLIP = -0.2, 0.9
_INNER_COLUMNS = 16
# Weights times grids: what PyTorch holds at once on a CPU and on a GPU, and what is worth a kernel's thread.
_CACHED, _HELD, _THREAD_WORK = 1 << 20, 1 << 25, 1 << 20


class Grids(NamedTuple):
    scales: Tensor
    biases: Tensor
    losses: Tensor


def round_group(
    weights: Tensor, shares: Tensor, costs: Tensor, top_code: int, dtype: torch.dtype, effort: Effort
) -> tuple[Tensor, ...]:
    """Codes `[stack, group size, rows]`, and scales and biases `[stack, 1, rows]` that `dtype` holds exactly.

    The weights are shaped as the codes. `shares` and `costs` are the group's part of a `Cholesky`.
    """
    clips = _clips(effort.clips, top_code)
    if weights.is_cpu and (kernel := load_kernel("quantize._grids")):
        return _with_kernel(kernel, (weights, shares, costs), clips, effort.finalists, top_code, dtype)
    step = max(32, (_CACHED if weights.is_cpu else _HELD) // (len(clips) * weights[..., 0].numel()))
    ends = torch.from_numpy(clips).to(weights.device)
    parts = [
        _with_torch(some[:, :, None], shares, costs, ends, effort.finalists, top_code, dtype)
        for some in weights.split(step, 2)
    ]
    return tuple(torch.cat(part, 2) for part in zip(*parts, strict=True))


@cache
def _clips(count: int, top_code: int) -> np.ndarray:
    """`[count², 2]`: the share of the range that its low and its high end move in by."""
    places = np.linspace(_LEAST_CLIP, _MOST_CLIP, count, dtype=np.float32) / max(top_code, 5)
    return np.stack(np.meshgrid(places, places, indexing="ij"), -1).reshape(-1, 2)


def _with_kernel(
    kernel: ModuleType,
    group: tuple[Tensor, ...],
    clips: np.ndarray,
    finalists: int,
    top_code: int,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    stack, size, rows = group[0].shape
    codes, grids = np.empty((stack, size, rows), np.float32), np.empty((2, stack, 1, rows), np.float32)
    limits = torch.finfo(dtype)
    given = (*(part.contiguous().numpy() for part in group), clips, size, finalists, top_code)
    given += (limits.eps, limits.smallest_normal, codes, *grids)
    threads = min(torch.get_num_threads(), codes.size * len(clips) // _THREAD_WORK)
    if threads > 1:
        list(_pool().map(lambda part: kernel.search(*given, part, threads), range(threads)))
    else:
        kernel.search(*given, 0, 1)
    # The kernel rounds to the dtype's precision, and this makes infinite what is past its range.
    return torch.from_numpy(codes), *torch.from_numpy(grids).to(dtype).float()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="grids")


def _with_torch(
    weights: Tensor,
    shares: Tensor,
    costs: Tensor,
    clips: Tensor,
    finalists: int,
    top_code: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    roots, (below, above) = costs.sqrt(), clips.T[..., None]
    low, high = weights.amin(1, keepdim=True), weights.amax(1, keepdim=True)
    scales, biases = (high - low) * ((1 - below - above) / top_code), torch.addcmul(low, below, high - low)
    codes = places_on(weights, scales, biases).round_().clamp_(0, top_code)
    grids = _fit(codes, weights, roots.diag_embed(), dtype)
    best = grids.losses.topk(finalists, 2, largest=False).indices
    places = places_on(weights, grids.scales.gather(2, best), grids.biases.gather(2, best))
    codes = _round_columns(places, shares, top_code)
    grids = _fit(codes, weights, roots[..., None] * shares.mT, dtype)
    best = grids.losses.min(2, keepdim=True).indices
    codes = codes.gather(2, best.expand_as(weights))
    return codes[:, :, 0], grids.scales.gather(2, best)[:, :, 0], grids.biases.gather(2, best)[:, :, 0]


def places_on(weights: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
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
