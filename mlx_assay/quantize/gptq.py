"""GPTQ: round a weight one column at a time, and let the later columns compensate for each error.

The method is from Frantar et al., "GPTQ" (arXiv 2210.17323). This file adds two things to it:

- Errors are also fed back between rows, so the loss is `tr(G ΔW H ΔWᵀ)`. H is the Hessian of the layer's
  inputs, and G is the Fisher factor of its outputs. YAQA (arXiv 2505.22988) also rounds against two such
  Kronecker factors.
- Each group's scale and bias come from a search (`grids.py`).

Weights are `[stack, rows, columns]`, so that a layer's experts are rounded together.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.effort import NORMAL, Effort
from mlx_assay.quantize.calibration.target import Rounded
from mlx_assay.quantize.grids import round_group
from mlx_assay.quantize.width import Width

_CACHED_ROWS = 2048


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
    weights: Tensor,
    inputs: Cholesky,
    outputs: Cholesky | None,
    width: Width,
    dtype: torch.dtype,
    effort: Effort = NORMAL,
) -> Rounded:
    """Round `[stack, rows, columns]`, with scales and biases that `dtype` holds exactly.

    Rows go in a few blocks, the most important first, and each block makes up for those before it.
    `outputs` has one matrix for each equal run of rows.
    """
    if outputs is None:
        return _round_rows(weights, inputs, width, dtype, effort)
    stack, rows, columns = weights.shape
    runs, size = outputs.order.shape
    # Each block holds its weights until it is rounded, and their errors from then on.
    errors = _take_rows(weights.reshape(runs, size, columns), outputs.order)
    blocks = []
    for start, stop in pairwise(sorted({0, *(round(end * size) for end in effort.row_blocks)})):
        now = slice(start, stop)
        block = _round_rows(
            _compensated(errors, outputs, now).reshape(stack, -1, columns), inputs, width, dtype, effort
        )
        blocks.append(Rounded(*(part.reshape(runs, stop - start, -1) for part in block)))
        errors[:, now] -= blocks[-1].values()
    restore = outputs.order.argsort()
    parts = (_take_rows(torch.cat(part, 1), restore) for part in zip(*blocks, strict=True))
    return Rounded(*(part.reshape(stack, rows, -1) for part in parts))


def _round_rows(
    weights: Tensor, inputs: Cholesky, width: Width, dtype: torch.dtype, effort: Effort
) -> Rounded:
    """Round each row by itself, a group at a time, and let the later groups make up for each error."""
    assert inputs.group_size == width.group_size
    _, rows, columns = weights.shape
    if weights.is_cpu and rows > _CACHED_ROWS:
        runs = weights.chunk(-(-rows // _CACHED_ROWS), 1)
        parts = [_round_rows(some, inputs, width, dtype, effort) for some in runs]
        return Rounded(*(torch.cat(part, 1) for part in zip(*parts, strict=True)))
    costs = (inputs.costs / inputs.costs.mean(-1, keepdim=True)).gather(1, inputs.order)
    # Columns are in the order of rounding, and each is contiguous: [stack, columns, rows].
    errors = _take_rows(weights.mT.contiguous(), inputs.order)
    groups = []
    for start in range(0, columns, width.group_size):
        now = slice(start, start + width.group_size)
        wanted = _compensated(errors, inputs, now)
        codes, scales, biases = round_group(
            wanted, inputs.shares[:, now, now], costs[:, now], 2**width.bits - 1, dtype, effort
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
