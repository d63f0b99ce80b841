"""Measure how much KL each weight's rounding would add, at any width."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from mlx_assay.quantize.calibration import vocabulary
from mlx_assay.quantize.calibration.moments import (
    INPUT_DAMPING,
    OUTPUT_DAMPING,
    TABLE_DAMPING,
    Damping,
    Moments,
)
from mlx_assay.quantize.calibration.survey import survey_block
from mlx_assay.quantize.calibration.tape import Tape
from mlx_assay.quantize.calibration.target import Target, in_layer, slabs
from mlx_assay.quantize.calibration.workspace import Workspace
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
    device = reference.device
    tape = Tape(reference, windows, Workspace(folder, device), lambda share: advance(_FORWARD * share))
    results: dict[str, Sensitivity] = {}

    def add(name: str, weights: Tensor, costs: dict[str, tuple[Tensor, Tensor]]) -> None:
        """`[stack, rows, columns]`, and for each method the cost of an error by row and by column."""
        totals = results.setdefault(name, {method: {} for method in costs})
        for size in (size for size in AFFINE_GROUPS if weights.shape[-1] % size == 0):
            groups = weights.unflatten(-1, (-1, size))
            # An error is uniform over a step, and the KL is half of the quadratic form.
            squares = (groups.amax(-1) - groups.amin(-1)).square() / (12 * 2 * tape.tokens)
            for method, (rows, columns) in costs.items():
                ranked = columns.unflatten(-1, (-1, size)).sort(descending=True).values
                if method == "calibrated":
                    # A fitted grid puts a level on the one weight of a group that outweighs the rest.
                    ranked[..., 0] = ranked[..., 1]
                loss = rows[:, None] @ squares @ ranked.sum(-1, keepdim=True)
                totals[method][str(size)] = totals[method].get(str(size), 0.0) + float(loss.sum())

    for layer in reversed(tape.layers):
        present = {target.name: target for target in in_layer(targets, layer)}
        survey = survey_block(tape, layer, list(present.values()), tape.gradients, with_inputs=True)
        for group, inputs in survey.inputs.items():
            names = [name for name in group if name in survey.outputs]
            # The targets of one product share its inputs, whose weights count all of their gradients.
            diagonals = torch.cat([_diagonal(survey.outputs[name]) for name in names], 1)
            whole = diagonals.sum(1, keepdim=True) + 1e-30
            for experts in inputs.slabs(present[names[0]].shape[1]):
                plain, left = _costs(inputs, experts, INPUT_DAMPING)
                for name in names:
                    rows = _costs(survey.outputs[name], experts, OUTPUT_DAMPING)
                    plain_rows, left_rows = (cost / whole[experts] for cost in rows)
                    costs = {"rtn": (plain_rows, plain), "calibrated": (left_rows, left)}
                    add(name, present[name].read(experts, device), costs)
        advance((1 - _FORWARD) / len(tape.layers))
    for target, columns, shares, _ in vocabulary.tables(tape, in_layer(targets, None), tape.gradients):
        plain, left = _costs(columns, slice(0, 1), TABLE_DAMPING)
        for some in slabs(*target.shape[1:]):
            costs = {"rtn": (shares[None, some], plain), "calibrated": (shares[None, some], left)}
            add(target.name, target.read_rows(some.start, some.stop, device)[None], costs)
    return results


def _diagonal(sample: Moments) -> Tensor:
    return sample.sums.diagonal(dim1=-2, dim2=-1).flatten(1)


def _costs(sample: Moments, experts: slice, damping: Damping) -> tuple[Tensor, Tensor]:
    """What an error in each place costs by itself, and once other places have made up for it."""
    plain = _diagonal(sample)[experts]
    return plain, sample.feedback(experts, damping).costs.view_as(plain).minimum(plain)
