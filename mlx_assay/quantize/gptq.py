"""GPTQ: round a weight one column at a time, and let the later columns compensate for each error.

The method is from Frantar et al., "GPTQ" (arXiv 2210.17323). This file adds two things to it:

- Errors are also fed back between rows, so the loss is `tr(G ΔW H ΔWᵀ)`. H is the Hessian of the layer's
  inputs, and G is the Fisher factor of its outputs. YAQA (arXiv 2505.22988) also rounds against two such
  Kronecker factors.
- Each group's scale and bias come from a grid search, and are then refitted by least squares.

Weights are `[stack, rows, columns]`, so that a layer's experts are rounded together. In the grid search,
arrays are `[stack, group size, grids, rows]`, with 1 for an axis that they do not vary along.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.target import Rounded
from mlx_assay.quantize.width import Width

# Where the blocks of rows end. The first are small, because a few directions of G outweigh the rest.
ROW_BLOCKS = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
# Each row tries many grids, and these stay in a CPU's cache.
_CACHED_ROWS, _FEW_ROWS = 1024, 32

# How far each end of a group's range may move in, in steps of its grid. Every pair is tried.
CLIPS = (-0.2, 0.15, 0.5, 0.9)
# The grids that round best without feedback are tried with it.
FINALISTS = 4
_INNER_COLUMNS = 16


class Cholesky(NamedTuple):
    """A damped Hessian as `U D Uᵀ`, with U unit upper triangular, and its columns in act-order."""

    order: Tensor
    """`[stack, n]`"""
    shares: Tensor
    """U `[stack, n, n]`, in act-order. Column `j` absorbs `shares[i, j]` of the error in column `i`."""
    costs: Tensor
    """D `[stack, n]`, in the original order: the loss from a unit error after it has been compensated."""
    group_size: int
    """MLX stores groups of adjacent columns, so act-order sorts groups, then the columns in each."""

    @classmethod
    def of(cls, matrix: Tensor, group_size: int = 1) -> "Cholesky":
        groups = matrix.diagonal(dim1=-2, dim2=-1).unflatten(-1, (-1, group_size))
        outer = groups.sum(-1).argsort(descending=True, stable=True)
        inner = _take_rows(groups, outer).argsort(descending=True, stable=True)
        order = (inner + group_size * outer[..., None]).flatten(1)
        rising = order.flip(-1)
        factor = torch.linalg.cholesky(_take_columns(_take_rows(matrix, rising), rising)).flip(-2, -1)
        pivots = factor.diagonal(dim1=-2, dim2=-1).clone()
        costs = pivots.square().gather(1, order.argsort())
        return cls(order, factor.div_(pivots[:, None]), costs, group_size)

    def divide(self, rows: Tensor) -> Tensor:
        """`[stack, rows, n]` times the matrix's inverse."""
        solve = torch.linalg.solve_triangular
        half = solve(self.shares, _take_columns(rows, self.order).mT, upper=True, unitriangular=True)
        half /= self.costs.gather(1, self.order)[..., None]
        whole = solve(self.shares.mT, half, upper=False, unitriangular=True)
        return _take_columns(whole.mT, self.order.argsort())


def round_weights(
    weights: Tensor, inputs: Cholesky, outputs: Cholesky | None, width: Width, dtype: torch.dtype
) -> Rounded:
    """Round `[stack, rows, columns]`, with scales and biases that `dtype` holds exactly.

    Rows go in a few blocks, the most important first, and each block makes up for those before it.
    `outputs` has one matrix for each equal run of rows.
    """
    if outputs is None:
        return _round_rows(weights, inputs, width, dtype)
    stack, rows, columns = weights.shape
    runs, size = outputs.order.shape
    # Each block holds its weights until it is rounded, and their errors from then on.
    errors = _take_rows(weights.reshape(runs, size, columns), outputs.order)
    blocks = []
    for start, stop in pairwise(sorted({0, *(round(end * size) for end in ROW_BLOCKS)})):
        now = slice(start, stop)
        block = _round_rows(
            _compensated(errors, outputs, now).reshape(stack, -1, columns), inputs, width, dtype
        )
        blocks.append(Rounded(*(part.reshape(runs, stop - start, -1) for part in block)))
        errors[:, now] -= blocks[-1].values()
    restore = outputs.order.argsort()
    parts = (_take_rows(torch.cat(part, 1), restore) for part in zip(*blocks, strict=True))
    return Rounded(*(part.reshape(stack, rows, -1) for part in parts))


def _round_rows(weights: Tensor, inputs: Cholesky, width: Width, dtype: torch.dtype) -> Rounded:
    """Round each row by itself, a group at a time, and let the later groups make up for each error."""
    assert inputs.group_size == width.group_size
    stack, rows, columns = weights.shape
    step = max(_FEW_ROWS, _CACHED_ROWS // stack) if weights.is_cpu else rows
    if rows > step:
        parts = [_round_rows(some, inputs, width, dtype) for some in weights.chunk(-(-rows // step), 1)]
        return Rounded(*(torch.cat(part, 1) for part in zip(*parts, strict=True)))
    costs = (inputs.costs / inputs.costs.mean(-1, keepdim=True)).gather(1, inputs.order)
    # Columns are in the order of rounding, and each is contiguous: [stack, columns, rows].
    errors = _take_rows(weights.mT.contiguous(), inputs.order)
    groups = []
    for start in range(0, columns, width.group_size):
        now = slice(start, start + width.group_size)
        wanted = _compensated(errors, inputs, now)
        codes, scales, biases = round_group(
            wanted, inputs.shares[:, now, now], costs[:, now], 2**width.bits - 1, dtype
        )
        errors[:, now] -= torch.addcmul(biases, codes, scales)
        groups.append((codes.to(torch.uint8), scales, biases))
    places = inputs.order.argsort()
    group_places = places[:, :: width.group_size] // width.group_size
    ordered = zip(zip(*groups, strict=True), (places, group_places, group_places), strict=True)
    return Rounded(*(_take_rows(torch.cat(part, 1), order).mT.contiguous() for part, order in ordered))


def _compensated(errors: Tensor, cholesky: Cholesky, now: slice) -> Tensor:
    """The weights at `now`, updated to compensate for the errors of all that were rounded before.

    They are rounded together, so each passes on its share before it is rounded.
    """
    owed = cholesky.shares[:, : now.start, now].mT @ errors[:, : now.start]
    # MPS in PyTorch 2.11 copies a strided view, and then reads the copy at the view's offset.
    shares = cholesky.shares[:, now, now].clone().mT
    return errors[:, now] + torch.linalg.solve_triangular(shares, owed, upper=False, unitriangular=True)


def _take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    stack, count, columns = matrices.shape
    flat = rows + count * torch.arange(stack, device=rows.device)[:, None]
    return matrices.reshape(-1, columns).index_select(0, flat.flatten()).view(stack, -1, columns)


def _take_columns(matrices: Tensor, columns: Tensor) -> Tensor:
    return matrices.gather(2, columns[:, None].expand_as(matrices))


class Grids(NamedTuple):
    scales: Tensor
    biases: Tensor
    losses: Tensor


def round_group(
    weights: Tensor, shares: Tensor, costs: Tensor, top_code: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes `[stack, group size, rows]`, and scales and biases `[stack, 1, rows]` that `dtype` holds exactly.

    The weights are shaped as the codes. `shares` and `costs` are the group's part of a `Cholesky`.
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
