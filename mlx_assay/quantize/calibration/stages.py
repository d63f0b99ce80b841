"""Find out by running it in which order a block uses its weights, and which write to the residual stream."""

from functools import partial

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.tape import Tape
from mlx_assay.quantize.calibration.taps import Group, Site, Taps, exact_product
from mlx_assay.quantize.calibration.vocabulary import slope


def find_stages(tape: Tape, layer: int, taps: Taps, hidden: Tensor) -> list[list[Group]]:
    """The groups in the order of their first use. Those in one stage take the same inputs."""
    stages: list[tuple[Tensor, list[Group]]] = []

    def watch(site: Site, inputs: Tensor) -> Tensor:
        if site.rows and not any(site.group in groups for _, groups in stages):
            if not stages or stages[-1][0] is not inputs:
                stages.append((inputs, []))
            stages[-1][1].append(site.group)
        return exact_product(site, inputs)

    taps.handler = watch
    tape.run(layer, 0, hidden)
    return [groups for _, groups in stages]


def find_writers(tape: Tape, layer: int, taps: Taps, hidden: Tensor, plain: set[str]) -> dict[Site, float]:
    """The sites of `plain` targets whose outputs are added to the block's input, each with its multiplier."""
    size = hidden.shape[-1]
    probe = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)
    probe *= hidden.float().std()

    def answer(probed: Site | None, site: Site, inputs: Tensor) -> Tensor:
        shape = (*inputs.shape[:-1], size)
        if len(site.exact) != size:
            return exact_product(site, inputs)
        if site is probed and shape == probe.shape:
            return probe.clone()
        return inputs.new_zeros(shape)

    def output(probed: Site | None) -> Tensor:
        taps.handler = partial(answer, probed)
        return tape.run(layer, 0, hidden)

    silent = output(None)
    writers = {}
    for site in [
        site for site in taps.sites.values() if len(site.exact) == size and site.rows.keys() & plain
    ]:
        change = output(site) - silent
        gain = slope(probe, change)
        if (change - gain * probe).norm() < 0.01 * change.norm():
            writers[site] = gain
    return writers
