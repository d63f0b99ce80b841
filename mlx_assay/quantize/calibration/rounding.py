"""Choose codes, scales and biases that keep `tr(G ΔW H ΔWᵀ)` small.

H weighs errors by the inputs that a matrix sees, and G by what its outputs do to the model's prediction.
Every function takes a stack of matrices, so that experts are rounded together.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.grids import fit_grids, reciprocal
from mlx_assay.quantize.width import Width

# Where the blocks of rows end. The first are small, because a few directions of G outweigh the rest.
ROW_BLOCKS = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
_OUTER_COLUMNS = 128
_INNER_COLUMNS = 16
_CACHED_ELEMENTS = 1 << 18


class Rounded(NamedTuple):
    codes: Tensor
    """`[stack, rows, columns]`, uint8."""
    scales: Tensor
    """`[stack, rows, groups]`, as are the biases."""
    biases: Tensor

    def values(self) -> Tensor:
        groups = self.codes.unflatten(-1, (self.scales.shape[-1], -1))
        return torch.addcmul(self.biases[..., None], groups, self.scales[..., None]).flatten(-2)


class Feedback(NamedTuple):
    """A positive definite matrix as `U D Uᵀ`, with U unit upper triangular, in order of falling diagonal."""

    order: Tensor
    """`[stack, n]`"""
    shares: Tensor
    """U, in that order: `shares[i, j]` of the error at `i` is made up for at `j`."""
    costs: Tensor
    """D, in the original order: what an error costs once all later ones have made up for it."""

    @classmethod
    def of(cls, matrix: Tensor) -> "Feedback":
        order = matrix.diagonal(dim1=-2, dim2=-1).argsort(descending=True, stable=True)
        rising = order.flip(-1)
        factor = torch.linalg.cholesky(_take_columns(_take_rows(matrix, rising), rising)).flip(-2, -1)
        pivots = factor.diagonal(dim1=-2, dim2=-1).clone()
        return cls(order, factor.div_(pivots[:, None]), pivots.square().gather(1, order.argsort()))

    def divide(self, rows: Tensor) -> Tensor:
        """`[stack, rows, n]` times the matrix's inverse."""
        solve = torch.linalg.solve_triangular
        half = solve(self.shares, _take_columns(rows, self.order).mT, upper=True, unitriangular=True)
        half /= self.costs.gather(1, self.order)[..., None]
        whole = solve(self.shares.mT, half, upper=False, unitriangular=True)
        return _take_columns(whole.mT, self.order.argsort())


def round_weights(
    weights: Tensor, inputs: Feedback, outputs: Feedback | None, width: Width, dtype: torch.dtype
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
        owed = outputs.shares[:, :start, now].mT @ errors[:, :start]
        # The rows of one block are rounded together, so each passes on its share before it is rounded.
        wanted = errors[:, now] + torch.linalg.solve_triangular(
            outputs.shares[:, now, now].mT, owed, upper=False, unitriangular=True
        )
        block = _round_rows(wanted.reshape(stack, -1, columns), inputs, width, dtype)
        blocks.append(Rounded(*(part.reshape(runs, stop - start, -1) for part in block)))
        errors[:, now] -= blocks[-1].values()
    restore = outputs.order.argsort()
    parts = (_take_rows(torch.cat(part, 1), restore) for part in zip(*blocks, strict=True))
    return Rounded(*(part.reshape(stack, rows, -1) for part in parts))


def _round_rows(weights: Tensor, inputs: Feedback, width: Width, dtype: torch.dtype) -> Rounded:
    """Round each row by itself, a column at a time, and let the later columns make up for each error."""
    stack, rows, columns = weights.shape
    top_code = 2**width.bits - 1
    groups = weights.unflatten(-1, (-1, width.group_size))
    costs = (inputs.costs / inputs.costs.mean(-1, keepdim=True)).view(stack, 1, -1, width.group_size)
    step = max(1, _CACHED_ELEMENTS // (stack * columns)) if weights.is_cpu else rows
    grids = [fit_grids(some, costs, top_code, dtype) for some in groups.split(step, 1)]
    scales, biases = (torch.cat(part, 1) for part in zip(*grids, strict=True))

    # From here on, columns are in the order of rounding and each is contiguous: [stack, columns, rows].
    errors = _take_rows((groups - biases).flatten(-2).mT.contiguous(), inputs.order)
    codes = torch.empty_like(errors, dtype=torch.uint8)
    by_group = scales[..., 0].mT.contiguous()
    for start in range(0, columns, _OUTER_COLUMNS):
        now = slice(start, start + _OUTER_COLUMNS)
        wanted = torch.baddbmm(errors[:, now], inputs.shares[:, :start, now].mT, errors[:, :start])
        steps = _take_rows(by_group, inputs.order[:, now] // width.group_size)
        _round_columns(wanted, errors[:, now], steps, inputs.shares[:, now, now], top_code)
        codes[:, now] = wanted
    return Rounded(_take_rows(codes, inputs.order.argsort()).mT.contiguous(), scales[..., 0], biases[..., 0])


def _round_columns(wanted: Tensor, errors: Tensor, steps: Tensor, shares: Tensor, top_code: int) -> None:
    """In place, `wanted` becomes the codes, and `errors` goes from the weights to what the codes miss."""
    columns = zip(*(part.split(1, 1) for part in (wanted, errors, steps, reciprocal(steps))), strict=True)
    for start in range(0, wanted.shape[1], _INNER_COLUMNS):
        now = slice(start, start + _INNER_COLUMNS)
        block = wanted[:, now]
        block += shares[:, :start, now].mT @ errors[:, :start]
        for share in shares[:, now, now].triu(1)[..., None].unbind(1):
            code, error, step, inverse = next(columns)
            code.mul_(inverse).round_().clamp_(0, top_code)
            block.addcmul_(share, error.addcmul_(code, step, value=-1))


def _take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    stack, count, columns = matrices.shape
    flat = rows + count * torch.arange(stack, device=rows.device)[:, None]
    return matrices.reshape(-1, columns).index_select(0, flat.flatten()).view(stack, -1, columns)


def _take_columns(matrices: Tensor, columns: Tensor) -> Tensor:
    return matrices.gather(2, columns[:, None].expand_as(matrices))
