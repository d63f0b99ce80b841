"""Carry the gradient back through one block, and note what each product's outputs do to the prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.moments import Moments, energy
from mlx_assay.quantize.calibration.precision import narrowed
from mlx_assay.quantize.calibration.tape import Tape
from mlx_assay.quantize.calibration.taps import Group, Site, exact_product
from mlx_assay.quantize.calibration.target import Target


@dataclass
class Survey:
    outputs: dict[str, Moments] = field(default_factory=dict)
    """Of the gradients, by target."""
    energies: dict[tuple[Group, int, int], Tensor] = field(default_factory=dict)
    """The squared gradient at each token of a product, by group, expert and batch."""
    inputs: dict[Group, Moments] = field(default_factory=dict)
    """Of the source's inputs, weighted by those energies."""

    def typical_energy(self, group: Group) -> float:
        found = [energies for key, energies in self.energies.items() if key[0] == group]
        return float(torch.cat(found).median()) if found else 1.0

    def pack(self) -> Any:
        """Plain data, with what quantizing needs."""
        return {name: (each.sums, each.counts) for name, each in self.outputs.items()}, self.energies

    @classmethod
    def unpack(cls, packed: Any) -> "Survey":
        outputs, energies = packed
        return cls({name: Moments(*parts) for name, parts in outputs.items()}, energies)


def survey_block(
    tape: Tape, layer: int, targets: Sequence[Target], gradients: list[Tensor], *, with_inputs: bool = False
) -> Survey:
    """`gradients` goes from those at the block's output to those at its input, in place."""
    survey = Survey()
    shapes = {target.name: target.shape for target in targets if target.width}
    device = tape.reference.device

    def note(site: Site, batch: int, inputs: Tensor, gradient: Tensor) -> None:
        inputs, gradient = inputs.flatten(0, -2), gradient.flatten(0, -2)
        energies = survey.energies[site.group, site.expert, batch] = energy(gradient)
        for name in site.rows.keys() & shapes:
            experts, rows, columns = shapes[name]
            if name not in survey.outputs:
                survey.outputs[name] = Moments.of_outputs(experts, rows, device)
            survey.outputs[name].add_gradients(site.expert, gradient[:, site.rows[name]], inputs)
        if with_inputs:
            if site.group not in survey.inputs:
                survey.inputs[site.group] = Moments.empty(experts, 1, columns, device)
            survey.inputs[site.group].add(site.expert, narrowed(inputs * energies.sqrt()[:, None]))

    def watch(batch: int, site: Site, inputs: Tensor) -> Tensor:
        outputs = exact_product(site, inputs)
        if outputs.requires_grad and site.rows.keys() & shapes:
            outputs.register_hook(partial(note, site, batch, inputs.detach()))
        return outputs

    with tape.tapped(layer, targets) as taps, torch.enable_grad():
        for batch, stored in enumerate(tape.inputs(layer)):
            taps.handler = partial(watch, batch)
            hidden = stored.float().requires_grad_()
            outputs = tape.run(layer, batch, hidden)
            [gradients[batch]] = torch.autograd.grad(outputs, hidden, gradients[batch])
    return survey
