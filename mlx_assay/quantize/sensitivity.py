"""Estimate the KL that quantizing each weight would add, at any width, without quantizing it.

Rounding error is modelled as uniform noise over one step of the grid. The Kronecker factors from `fisher.py`
turn that noise into a KL. `allocation.py` then spends a budget by these figures.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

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
        return _measure(reference, windows, targets, folder, advance)


def _measure(
    reference: Reference,
    windows: list[list[int]],
    targets: Sequence[Target],
    folder: Path,
    advance: Callable[[float], None],
) -> dict[str, Sensitivity]:
    device = reference.device
    replay = Replay(reference, windows, Workspace(folder, device), lambda share: advance(_FORWARD * share))
    head = HeadFisher(replay, len(replay.batches))
    results: dict[str, Sensitivity] = {}

    def add(name: str, weights: Tensor, costs: dict[str, tuple[Tensor, Tensor]]) -> None:
        """`[stack, rows, columns]`, and for each method the cost of an error by row and by column."""
        totals = results.setdefault(name, {method: {} for method in costs})
        for size in (size for size in AFFINE_GROUPS if weights.shape[-1] % size == 0):
            groups = weights.unflatten(-1, (-1, size))
            # An error is uniform over a step, and the KL is half of the quadratic form.
            squares = (groups.amax(-1) - groups.amin(-1)).square() / (12 * 2 * replay.tokens)
            for method, (rows, columns) in costs.items():
                # MPS has sorted strided views as if they were contiguous (pytorch issue 175187).
                ranked = columns.contiguous().unflatten(-1, (-1, size)).sort(descending=True).values
                if method == "calibrated":
                    # A fitted grid puts a level on the one weight of a group that outweighs the rest.
                    ranked[..., 0] = ranked[..., 1]
                loss = rows[:, None] @ squares @ ranked.sum(-1, keepdim=True)
                totals[method][str(size)] = totals[method].get(str(size), 0.0) + float(loss.sum())

    for layer in reversed(replay.layers):
        present = {target.name: target for target in in_layer(targets, layer)}
        factors = block_factors(replay, layer, list(present.values()), head.gradients, with_inputs=True)
        for group, inputs in factors.inputs.items():
            names = [name for name in group if name in factors.outputs]
            # The targets of one product share its inputs, whose weights count all of their gradients.
            diagonals = torch.cat([_diagonal(factors.outputs[name]) for name in names], 1)
            whole = diagonals.sum(1, keepdim=True) + 1e-30
            for experts in inputs.slabs(present[names[0]].shape[1]):
                plain, left = _costs(inputs, experts, INPUT_DAMPING)
                for name in names:
                    rows = _costs(factors.outputs[name], experts, OUTPUT_DAMPING)
                    plain_rows, left_rows = (cost / whole[experts] for cost in rows)
                    costs = {"rtn": (plain_rows, plain), "calibrated": (left_rows, left)}
                    add(name, present[name].read(experts, device), costs)
        advance((1 - _FORWARD) / len(replay.layers))
    for target, columns, shares, _ in head.tables(in_layer(targets, None), head.gradients):
        plain, left = _costs(columns, slice(0, 1), TABLE_DAMPING)
        for some in slabs(*target.shape[1:]):
            costs = {"rtn": (shares[None, some], plain), "calibrated": (shares[None, some], left)}
            add(target.name, target.read_rows(some.start, some.stop, device)[None], costs)
    return results


def _diagonal(hessian: Hessian) -> Tensor:
    return hessian.sums.diagonal(dim1=-2, dim2=-1).flatten(1)


def _costs(hessian: Hessian, experts: slice, damping: Damping) -> tuple[Tensor, Tensor]:
    """The cost of a unit error in each row or column: under plain rounding, and with error feedback."""
    plain = _diagonal(hessian)[experts]
    return plain, hessian.cholesky(experts, damping).costs.view_as(plain).minimum(plain)
