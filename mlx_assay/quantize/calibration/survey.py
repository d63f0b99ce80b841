"""Carry the gradient back through one block, and note what each product's outputs do to the prediction."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.moments import Moments, energy
from mlx_assay.quantize.calibration.precision import narrowed
from mlx_assay.quantize.calibration.tape import Tape
from mlx_assay.quantize.calibration.taps import Group, Site, exact_product
from mlx_assay.quantize.calibration.target import Target


class Survey(NamedTuple):
    outputs: dict[str, Moments]
    """Of the gradients' directions, by target. A few tokens' lengths would drown out the rest."""
    inputs: dict[Group, Moments]
    """Of the source's inputs, each weighted by the squared length of its gradient."""


def survey_block(
    tape: Tape, layer: int, targets: Sequence[Target], gradients: list[Tensor], *, with_inputs: bool = False
) -> Survey:
    """`gradients` goes from those at the block's output to those at its input, in place."""
    survey = Survey({}, {})
    shapes = {target.name: target.shape for target in targets if target.width}
    device = tape.reference.device

    def note(site: Site, inputs: Tensor, gradient: Tensor) -> None:
        inputs, gradient = inputs.flatten(0, -2), gradient.flatten(0, -2)
        lengths = energy(gradient).sqrt()[:, None]
        directions = narrowed(gradient / lengths)
        for name in site.rows.keys() & shapes:
            experts, rows, columns = shapes[name]
            if name not in survey.outputs:
                survey.outputs[name] = Moments.of_outputs(experts, rows, device)
            survey.outputs[name].add(site.expert, directions[:, site.rows[name]])
        if with_inputs:
            if site.group not in survey.inputs:
                survey.inputs[site.group] = Moments.empty(experts, 1, columns, device)
            survey.inputs[site.group].add(site.expert, narrowed(inputs * lengths))

    def watch(site: Site, inputs: Tensor) -> Tensor:
        outputs = exact_product(site, inputs)
        if outputs.requires_grad and site.rows.keys() & shapes:
            outputs.register_hook(partial(note, site, inputs.detach()))
        return outputs

    with tape.tapped(layer, targets) as taps, torch.enable_grad():
        taps.handler = watch
        for batch, stored in enumerate(tape.inputs(layer)):
            hidden = stored.float().requires_grad_()
            outputs = tape.run(layer, batch, hidden)
            [gradients[batch]] = torch.autograd.grad(outputs, hidden, gradients[batch])
    return survey
