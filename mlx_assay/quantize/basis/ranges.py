"""Narrow the ranges of a weight's groups, by reordering, scaling or mixing its channels.

Rounding loses `Σ rows[r] · range[r, g]² · Σ costs[j]` over each row `r` and group `g` with its columns `j`.
The costs are the pivots of the Cholesky factors of G and H. Here the weights come multiplied by `√rows`.

Rotations of value heads are from SpinQuant (arXiv 2405.16406). OptRot (arXiv 2512.24124) also learns them on
a norm of the weights, and not on the model's outputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Columns are exchanged within bundles of at most this many groups, so that the work grows as the weight does.
_BUNDLE = 24
_SCALE_STEPS, _SCALE_RATE, _LARGEST_SCALE = 20, 0.04, 4.0
_MIXING_STEPS, _MIXING_RATE = 80, 0.025
_TINY = 1e-20


def grouping(
    weights: Tensor, costs: Tensor, size: int, sweeps: int, *, signed: bool
) -> tuple[Tensor, Tensor]:
    """An order of the columns of `[stack, rows, columns]`, and a sign for each new column.

    One place of every group is emptied at a time, and those columns are exchanged where that loses less.
    """
    stack, rows, columns = weights.shape
    groups = max(count for count in range(1, _BUNDLE + 1) if columns // size % count == 0)
    generator = torch.Generator().manual_seed(0)
    # [bundles, places, groups], and the rows last.
    order = torch.arange(stack * columns, device=weights.device).view(-1, groups, size).mT
    signs = torch.ones_like(order, dtype=weights.dtype)
    flat, costs = weights.mT.reshape(-1, rows), costs.flatten()
    for _ in range(sweeps):
        places = torch.rand(order.shape, generator=generator).argsort(1).to(order.device)
        order, signs = order.gather(1, places), signs.gather(1, places)
        values, totals = flat[order] * signs[..., None], costs[order].sum(1)
        highs, lows = [values[:, -1]], [values[:, -1]]
        for place in range(size - 2, 0, -1):
            highs.append(highs[-1].maximum(values[:, place]))
            lows.append(lows[-1].minimum(values[:, place]))
        high, low = highs[-1], lows[-1]
        for place in range(size):
            ends = (high, low) if not highs else (high.maximum(highs.pop()), low.minimum(lows.pop()))
            totals -= costs[order[:, place]]
            taken, flips = _exchanged(values[:, place], *ends, costs[order[:, place]], totals, signed)
            order[:, place] = order[:, place].gather(1, taken)
            signs[:, place] = signs[:, place].gather(1, taken) * flips
            totals += costs[order[:, place]]
            new = flat[order[:, place]] * signs[:, place, :, None]
            high, low = (high.maximum(new), low.minimum(new)) if place else (new, new)
    return order.mT.reshape(stack, columns) % columns, signs.mT.reshape(stack, columns)


def _exchanged(
    columns: Tensor, high: Tensor, low: Tensor, costs: Tensor, totals: Tensor, signed: bool
) -> tuple[Tensor, Tensor]:
    """For each group, whose other columns lie between `low` and `high`, the column to take and its sign."""

    def losses_of(columns: Tensor) -> Tensor:
        ranges = high[:, :, None].maximum(columns[:, None]).sub_(low[:, :, None].minimum(columns[:, None]))
        return torch.linalg.vector_norm(ranges, dim=-1).square() * (totals[:, :, None] + costs[:, None])

    plain = losses_of(columns)
    losses = plain.minimum(losses_of(-columns)) if signed else plain
    taken = own = torch.arange(columns.shape[1], device=columns.device).expand_as(costs)
    for _ in range(3):
        held = losses.gather(2, taken[:, None].expand_as(losses))
        change = held - held.diagonal(dim1=1, dim2=2)[..., None]
        partners = (change + change.mT).argmin(2)
        taken = taken.gather(1, torch.where(partners.gather(1, partners) == own, partners, own))
    return taken, torch.where((losses < plain).gather(2, taken[..., None])[..., 0], -1.0, 1.0)


def _squared_ranges(groups: Tensor) -> Tensor:
    """A smooth stand-in, up to a factor: the 8-norm of the last axis about its mean."""
    return ((groups - groups.mean(-1, keepdim=True)).square().square().square().mean(-1) + _TINY) ** 0.25


def _descended(start: Tensor, loss: Callable[[Tensor], Tensor], steps: int, rate: float) -> Tensor:
    """By Adam, with a rate that falls to zero. `loss` has one value for each of the independent problems."""
    point = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([point], rate)
    with torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            optimizer.zero_grad()
            (loss(point) + _TINY).log().sum().backward()
            optimizer.step()
    return point.detach()


def column_scales(weights: Tensor, costs: Tensor, size: int) -> Tensor:
    """`[stack, columns]`: what to multiply the columns of `[stack, rows, columns]` by."""
    weights = weights / (weights.square().mean((1, 2), keepdim=True).sqrt() + _TINY)
    costs = costs / costs.mean(-1, keepdim=True)

    def loss(logs: Tensor) -> Tensor:
        ranges = _squared_ranges((weights * logs.exp()[:, None]).unflatten(-1, (-1, size))).sum(1)
        return (ranges * (costs * (-2 * logs).exp()).unflatten(-1, (-1, size)).sum(-1)).sum(-1)

    # This is the best answer if ranges follow standard deviations.
    start = (costs / (weights.square().mean(1) + 1e-6)).log() / 4
    logs = _descended(start, loss, _SCALE_STEPS, _SCALE_RATE)
    return (logs - logs.mean(-1, keepdim=True)).exp().clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)


def head_mixing(
    values: Tensor, costs: Tensor, fisher: Tensor, outputs: Tensor, hessians: Tensor, sizes: tuple[int, int]
) -> Tensor:
    """`[heads, n, n]`: what to multiply each head's values by. The projection after them takes the inverse.

    The values' weights `[heads, n, columns]` have these `costs` and a `fisher` factor `[heads, n, n]`. The
    projection's are `[heads, readers, rows, n]`, with `hessians` `[heads, readers, n, n]`. `sizes` are the
    two weights' groups.
    """
    heads, size, _ = values.shape
    costs = costs.view(-1, sizes[0]).sum(-1)
    units = [part.square().mean().sqrt() + _TINY for part in (values, outputs)]
    values, outputs = values / units[0], outputs / units[1]
    costs, hessians = costs * units[0] ** 2, hessians * units[1] ** 2
    unit = hessians.diagonal(dim1=-2, dim2=-1).mean() + _TINY
    costs, hessians = costs * fisher.diagonal(dim1=-2, dim2=-1).mean() / unit, hessians / unit
    fisher = fisher / fisher.diagonal(dim1=-2, dim2=-1).mean()

    def pivots(matrices: Tensor) -> Tensor:
        return torch.linalg.cholesky_ex(matrices).L.diagonal(dim1=-2, dim2=-1).square()

    def loss(mixing: Tensor) -> Tensor:
        inverse = torch.linalg.inv_ex(mixing).inverse
        mixed = inverse.mT @ fisher @ inverse
        # Rows are rounded in a few blocks, so feedback removes only a part of their cost.
        rows = 0.75 * pivots(mixed) + 0.25 * mixed.diagonal(dim1=-2, dim2=-1)
        first = (_squared_ranges((mixing @ values).unflatten(-1, (-1, sizes[0]))) @ costs * rows).sum(-1)
        columns = pivots(mixing[:, None] @ hessians @ mixing[:, None].mT).view(-1, sizes[1]).sum(-1)
        read = (outputs @ inverse[:, None]).permute(2, 0, 1, 3).reshape(outputs.shape[2], -1, sizes[1])
        return first.sum() + _squared_ranges(read).sum(0) @ columns

    noise = torch.randn(heads, size, size, generator=torch.Generator().manual_seed(0))
    start = torch.linalg.qr(noise).Q.to(values.device)
    mixing = _descended(start, loss, _MIXING_STEPS, _MIXING_RATE * (64 / size) ** 0.5)
    return mixing / mixing.square().sum(-1).mean(-1).sqrt()[:, None, None]
