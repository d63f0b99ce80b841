"""Estimate the KL that quantizing each weight would add, at any width and by any method.

Plain rounding's error is measured on a sample of rows, and a calibration's is modelled as noise. The
Kronecker factors from `fisher.py` turn an error into a KL. `allocation.py` spends a budget by these figures.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlx_assay.devices.torch_operations import spot_checks
from mlx_assay.errors import InputError
from mlx_assay.kernels import expand_packed
from mlx_assay.quantize.calibration.effort import FITTED
from mlx_assay.quantize.calibration.replay import Examples, Replay
from mlx_assay.quantize.calibration.target import Target, in_layer, slabs
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.quantize.fisher import Ends, HeadFisher, block_factors
from mlx_assay.quantize.hessian import INPUT_DAMPING, OUTPUT_DAMPING, TABLE_DAMPING, Damping, Hessian
from mlx_assay.quantize.rtn import quantize
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, Width
from mlx_assay.reference.model import Reference

Sensitivity = dict[str, dict[str, float]]
"""The KL that a weight adds: by method (`rtn`, `low` or `calibrated`), and then by width."""

_FORWARD = 0.25
_SAMPLED_ROWS, _SAMPLED_WEIGHTS = 64, 1 << 17
# These two were measured on SmolLM2-135M.
# What is left of a block's error once later weights have been fitted to make up for it. The head has none.
_UNCORRECTED = 0.75
# Errors in a block multiply each other, so a loss grows faster than the squared step: by this, times that.
_COMPOUNDING = {"rtn": 12, "low": 6, "calibrated": 6}
# The share of tokens that is taken as routed evenly. An expert's own cost counts half at this many tokens.
_EVEN_ROUTING, _PRIOR_TOKENS = 0.25, 64


class Costs(NamedTuple):
    """An error `e` in a weight adds a KL of about `rows[r] · e² · columns[c]`."""

    rows: Tensor
    """`[experts, rows]`"""
    columns: Tensor
    """`[experts, columns]`"""


class Factors(NamedTuple):
    """What the text shows of one weight."""

    target: Target
    plain: Costs
    fed_back: Costs
    """What is left once error feedback has made up for a part."""
    inputs: Hessian
    outputs: Hessian | None
    """None outside the blocks."""


@torch.no_grad()
def measure(
    reference: Reference,
    windows: Examples,
    targets: Sequence[Target],
    folder: Path,
    advance: Callable[[float], None],
    ends_of: Callable[[Replay, int], Ends] = HeadFisher,
) -> dict[str, Sensitivity]:
    """The sensitivity of each target that the text reaches. `folder` takes the activations meanwhile."""
    with spot_checks(reference.device):
        return {
            name: _sensitivity(factors, reference.device)
            for block in weight_factors(reference, windows, targets, folder, advance, ends_of)
            for name, factors in block.items()
        }


def _sensitivity(factors: Factors, device: torch.device) -> Sensitivity:
    target, is_table = factors.target, factors.outputs is None
    sizes = [size for size in AFFINE_GROUPS if target.shape[2] % size == 0]
    widths = [Width(bits, size) for bits in AFFINE_BITS for size in sizes]
    plain, fed_back = (_spread(costs, factors.inputs.counts) for costs in (factors.plain, factors.fed_back))
    # `low` takes no gradients, so it feeds nothing back between rows.
    fitted = {"low": Costs(plain.rows, fed_back.columns), "calibrated": fed_back}
    noises = _noises(target, [plain, *fitted.values()], sizes, device)
    losses = {"rtn": _rounding_losses(target, plain, noises[0, 0], widths)}
    for method, noise in zip(fitted, noises[1:].sum(-1).tolist(), strict=True):
        share = 1 if is_table or method == "low" else _UNCORRECTED
        losses[method] = [
            share * FITTED[width.bits] * noise[sizes.index(width.group_size)] / _top(width) ** 2
            for width in widths
        ]
    return {
        method: {
            str(width): loss * (1 + (0 if is_table else _COMPOUNDING[method]) / _top(width) ** 2)
            for width, loss in zip(widths, found, strict=True)
        }
        for method, found in losses.items()
    }


def planned_loss(factors: Factors) -> float:
    """Of calibration at the weight's own width, up to a factor that all weights share."""
    width, methods = factors.target.width, [factors.plain, factors.fed_back]
    assert width
    noises = _noises(factors.target, methods, [width.group_size], factors.plain.rows.device)
    return float(noises[1].sum()) / _top(width) ** 2


def _top(width: Width) -> int:
    return 2**width.bits - 1


def _spread(costs: Costs, counts: Tensor) -> Costs:
    """The costs if some of the tokens went to every expert alike, as on other text they might.

    An expert's rows share out its loss, and its columns are sums over its `counts` tokens.
    """
    if len(counts) == 1:
        return costs
    rows, columns, counts = *costs, counts.to(costs.rows.device)[:, None]
    per_token = (columns + _PRIOR_TOKENS * columns.sum(0) / counts.sum()) / (counts + _PRIOR_TOKENS)
    rows = (counts * rows + _PRIOR_TOKENS * (counts * rows).sum(0) / counts.sum()) / (counts + _PRIOR_TOKENS)
    return Costs(rows, torch.lerp(columns, counts.mean() * per_token, _EVEN_ROUTING))


def _noises(target: Target, methods: list[Costs], sizes: list[int], device: torch.device) -> Tensor:
    """`[methods, sizes, rows of all experts]`: the loss of errors as wide as each group's range."""
    experts, height, width = target.shape
    noises = torch.zeros(len(methods), len(sizes), experts, height, device=device)
    for expert, some in product(range(experts), slabs(height, width)):
        weights = target.read_rows(expert * height + some.start, expert * height + some.stop, device)
        for place, size in enumerate(sizes):
            groups = weights.unflatten(-1, (-1, size))
            squares = (groups.amax(-1) - groups.amin(-1)).square() / 12
            for method, (rows, columns) in enumerate(methods):
                # MPS has sorted strided views as if they were contiguous (pytorch issue 175187).
                ranked = columns[expert].contiguous().view(-1, size).sort(descending=True).values
                if method:
                    # A fitted grid puts a level on the one weight of a group that outweighs the rest.
                    ranked[..., 0] = ranked[..., 1]
                noises[method, place, expert, some] = rows[expert, some] * (squares @ ranked.sum(-1))
    return noises.flatten(2)


def _rounding_losses(target: Target, costs: Costs, noise: Tensor, widths: list[Width]) -> list[float]:
    """From the true errors of a sample of rows. MLX's grid holds a group's largest weight exactly."""
    _, height, columns = target.shape
    chosen, gains = priority_sample(noise, max(_SAMPLED_ROWS, _SAMPLED_WEIGHTS // columns))
    weights = target.read_chosen(chosen).cpu().numpy()
    if not np.isfinite(weights).all():
        raise InputError(f"Tensor {target.name} holds NaN or infinity. Download or export it again.")
    each = ((costs.rows.flatten()[chosen] * gains)[:, None] * costs.columns[chosen // height]).cpu().numpy()
    losses, rounded = [], np.empty_like(weights)
    for width in widths:
        expand_packed(quantize(weights, width), width.group_size, width.bits, rounded)
        rounded -= weights
        losses.append(float(np.vdot(each * rounded, rounded)))
    return losses


def priority_sample(sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Indices in order, and how many each stands for (Duffield et al., "Priority sampling", 2007)."""
    if len(sizes) <= count:
        return torch.arange(len(sizes), device=sizes.device), torch.ones_like(sizes)
    sizes = sizes + 1e-30
    draws = 1 - torch.rand(len(sizes), generator=torch.Generator().manual_seed(0)).to(sizes.device)
    priorities, indices = (sizes / draws).topk(count + 1)
    chosen = indices[:-1].contiguous().sort().values
    return chosen, (priorities[-1] / sizes[chosen]).clamp(min=1)


def weight_factors(
    reference: Reference,
    windows: Examples,
    targets: Sequence[Target],
    folder: Path,
    advance: Callable[[float], None],
    ends_of: Callable[[Replay, int], Ends] = HeadFisher,
) -> Iterator[dict[str, Factors]]:
    """By name, for each block from the last to the first, and then for the weights outside them."""
    work = Workspace(folder, reference.device)
    replay = Replay(reference, windows, work, lambda share: advance(_FORWARD * share))
    head = ends_of(replay, len(replay.batches))
    # The KL is half of the quadratic form.
    unit = 2 * replay.tokens
    for layer in reversed(replay.layers):
        present, found = {target.name: target for target in in_layer(targets, layer)}, {}
        factors = block_factors(replay, layer, list(present.values()), head.gradients, with_inputs=True)
        for group, inputs in factors.inputs.items():
            outputs = {name: factors.outputs[name] for name in group if name in factors.outputs}
            # The targets of one product share its inputs, whose weights count all of their gradients.
            whole = torch.cat(list(map(_diagonal, outputs.values())), 1).sum(1, keepdim=True) + 1e-30
            columns = _costs(inputs, INPUT_DAMPING)
            for name, fisher in outputs.items():
                rows = (cost / (whole * unit) for cost in _costs(fisher, OUTPUT_DAMPING))
                plain, fed_back = map(Costs, rows, columns)
                found[name] = Factors(present[name], plain, fed_back, inputs, fisher)
        yield found
        advance((1 - _FORWARD) / len(replay.layers))
    found = {}
    for target, hessian, shares, _ in head.tables(in_layer(targets, None), head.gradients):
        plain, fed_back = (Costs(shares[None] / unit, cost) for cost in _costs(hessian, TABLE_DAMPING))
        found[target.name] = Factors(target, plain, fed_back, hessian, None)
    yield found


def _diagonal(hessian: Hessian) -> Tensor:
    return hessian.sums.diagonal(dim1=-2, dim2=-1).flatten(1)


def _costs(hessian: Hessian, damping: Damping) -> tuple[Tensor, Tensor]:
    """The cost of a unit error in each row or column: under plain rounding, and with error feedback."""
    plain = _diagonal(hessian)
    pivots = [hessian.cholesky(experts, damping).costs for experts in hessian.slabs(plain.shape[1])]
    return plain, torch.cat(pivots).view_as(plain).minimum(plain)
