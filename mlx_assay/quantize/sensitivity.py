"""Estimate the KL that quantizing each weight would add, at any width, without quantizing it.

Rounding error is modelled as uniform noise over one step of the grid. The Kronecker factors from `fisher.py`
turn that noise into a KL. `allocation.py` then spends a budget by these figures.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mlx_assay.devices.torch_operations import spot_checks
from mlx_assay.quantize.calibration.replay import Replay
from mlx_assay.quantize.calibration.target import Target, in_layer, slabs
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.quantize.fisher import HeadFisher, block_factors
from mlx_assay.quantize.hessian import INPUT_DAMPING, OUTPUT_DAMPING, TABLE_DAMPING, Damping, Hessian
from mlx_assay.quantize.width import AFFINE_GROUPS
from mlx_assay.reference.model import Reference

Sensitivity = dict[str, dict[str, float]]
"""By method and then by group size: the KL that a weight adds, times the square of its top code."""

_FORWARD = 0.25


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
    windows: list[list[int]],
    targets: Sequence[Target],
    folder: Path,
    advance: Callable[[float], None],
) -> dict[str, Sensitivity]:
    """The sensitivity of each target that the text reaches. `folder` takes the activations meanwhile."""
    with spot_checks(reference.device):
        return {
            name: _sensitivity(factors, reference.device)
            for block in weight_factors(reference, windows, targets, folder, advance)
            for name, factors in block.items()
        }


def _sensitivity(factors: Factors, device: torch.device) -> Sensitivity:
    experts, height, width = factors.target.shape
    methods = {"rtn": factors.plain, "calibrated": factors.fed_back}
    sizes = [size for size in AFFINE_GROUPS if width % size == 0]
    totals = {method: {str(size): 0.0 for size in sizes} for method in methods}
    for expert, some in ((expert, some) for expert in range(experts) for some in slabs(height, width)):
        weights = factors.target.read_rows(expert * height + some.start, expert * height + some.stop, device)
        for size in sizes:
            groups = weights.unflatten(-1, (-1, size))
            # An error is uniform over a step.
            squares = (groups.amax(-1) - groups.amin(-1)).square() / 12
            for method, (rows, columns) in methods.items():
                # MPS has sorted strided views as if they were contiguous (pytorch issue 175187).
                ranked = columns[expert].contiguous().view(-1, size).sort(descending=True).values
                if method == "calibrated":
                    # A fitted grid puts a level on the one weight of a group that outweighs the rest.
                    ranked[..., 0] = ranked[..., 1]
                totals[method][str(size)] += float(rows[expert, some] @ squares @ ranked.sum(-1))
    return totals


def weight_factors(
    reference: Reference,
    windows: list[list[int]],
    targets: Sequence[Target],
    folder: Path,
    advance: Callable[[float], None],
) -> Iterator[dict[str, Factors]]:
    """By name, for each block from the last to the first, and then for the weights outside them."""
    work = Workspace(folder, reference.device)
    replay = Replay(reference, windows, work, lambda share: advance(_FORWARD * share))
    head = HeadFisher(replay, len(replay.batches))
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
