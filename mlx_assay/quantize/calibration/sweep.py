"""Quantize one block, on the inputs that the quantized blocks before it give."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.moments import INPUT_DAMPING, OUTPUT_DAMPING, Moments
from mlx_assay.quantize.calibration.precision import narrowed
from mlx_assay.quantize.calibration.rounding import Rounded, round_weights
from mlx_assay.quantize.calibration.stages import find_stages, find_writers
from mlx_assay.quantize.calibration.tape import Tape
from mlx_assay.quantize.calibration.taps import Group, Site, Taps, multiply
from mlx_assay.quantize.calibration.target import Target

# The share of the fitted correction that is applied. All of it would fit the text's accidents too.
CORRECTION = 0.5

Keep = Callable[[Target, list[Rounded]], None]


class _StageSeen(Exception):
    """The rest of the block need not run."""


def quantize_block(
    tape: Tape,
    layer: int,
    targets: Sequence[Target],
    gradients: dict[str, Moments],
    stream: list[Tensor],
    keep: Keep,
) -> None:
    """`stream` goes from the quantized model's inputs of this block to its outputs, in place."""
    with tape.tapped(layer, targets) as taps:
        block = _Block(tape, layer, taps, {target.name: target for target in targets})
        for position, groups in enumerate(block.stages, 1):
            fits = {group: _Fit(block, group) for group in groups if block.quantized(group)}
            later = {group for rest in block.stages[position:] for group in rest}
            for batch, hidden in enumerate(stream if fits else ()):
                block.observe(batch, hidden, fits, later)
            while fits:
                fits.popitem()[1].round(gradients, keep)
        taps.handler = lambda site, inputs: multiply(inputs, site.rounded)
        for batch, hidden in enumerate(stream):
            stream[batch] = tape.run(layer, batch, hidden)


class _Block:
    """A block that is partly quantized, and what the source's block did with the same text."""

    def __init__(self, tape: Tape, layer: int, taps: Taps, targets: dict[str, Target]) -> None:
        self.taps, self.targets, self.device = taps, targets, tape.reference.device
        self._run = partial(tape.run, layer)
        self._exact = tape.inputs(layer)
        self.stages = find_stages(tape, layer, taps, self._exact[0])
        plain = {name for name, target in targets.items() if target.shape[0] == 1}
        self.writers = find_writers(tape, layer, taps, self._exact[0], plain)
        self._source = [self._record(batch) for batch in range(len(self._exact))]

    def quantized(self, group: Group) -> list[Target]:
        return [self.targets[name] for name in group if self.targets[name].width]

    def observe(self, batch: int, hidden: Tensor, fits: dict[Group, "_Fit"], later: set[Group]) -> None:
        """Run as much of the block as the fits depend on, and show them what reaches their products."""
        source_inputs, source_outputs = map(dict, self._source[batch])
        drift = self._exact[batch].float() - hidden
        unseen = set(fits)
        same_routing = False

        def product(site: Site, inputs: Tensor) -> Tensor:
            nonlocal same_routing
            is_expert = any(self.targets[name].shape[0] > 1 for name in site.rows)
            outputs = None
            if site in self.writers and site in source_outputs and site.group not in later:
                outputs = multiply(inputs, site.rounded)
                drift.add_(source_outputs.pop(site) - outputs, alpha=self.writers[site])
            if site.group in fits:
                wanted = source_inputs.pop(site, None)
                if outputs is not None:
                    # What is added to the residual stream can also undo the error that is in it already.
                    miss = drift / self.writers[site]
                elif wanted is not None and wanted.shape == inputs.shape and (same_routing or not is_expert):
                    miss = wanted - inputs
                else:
                    miss = None
                fits[site.group].add(site.expert, inputs, miss)
                if not is_expert:
                    unseen.discard(site.group)
                if not unseen:
                    raise _StageSeen
            if self._routes(site) and site in source_outputs:
                # The source's routing gives each expert the same tokens in both runs.
                same_routing = True
                return source_outputs.pop(site).to(torch.float32, copy=True)
            if outputs is not None:
                return outputs
            # One expert's later products come before the next expert's earlier ones.
            if site.group in fits or site.group in later:
                return inputs.new_zeros(*inputs.shape[:-1], len(site.exact))
            return multiply(inputs, site.rounded)

        self.taps.handler = product
        with suppress(_StageSeen):
            self._run(batch, hidden)

    def _record(self, batch: int) -> tuple[dict[Site, Tensor], dict[Site, Tensor]]:
        """The outputs of writers and routers, and the inputs of the other products."""
        taken: dict[Site, Tensor] = {}
        given: dict[Site, Tensor] = {}
        last = narrow = torch.empty(0)

        def product(site: Site, inputs: Tensor) -> Tensor:
            nonlocal last, narrow
            if inputs is not last:
                last, narrow = inputs, inputs.to(site.exact.dtype, copy=True)
            outputs = multiply(narrow, site.exact)
            if site in self.writers or self._routes(site):
                given.setdefault(site, outputs.to(site.exact.dtype, copy=True))
            if site not in self.writers and self.quantized(site.group):
                taken.setdefault(site, narrow)
            return outputs

        self.taps.handler = product
        self._run(batch, self._exact[batch])
        return taken, given

    def _routes(self, site: Site) -> bool:
        return any(self.targets[name].is_router for name in site.rows)


class _Fit:
    """For one product: the weights that best give the source's outputs from the quantized model's inputs."""

    def __init__(self, block: _Block, group: Group) -> None:
        self._block, self._group = block, group
        self._writer = next((site for site in block.writers if site.group == group), None)
        experts, _, columns = block.targets[group[0]].shape
        self._inputs = Moments.empty(experts, 1, columns, block.device)
        size = len(self._writer.exact) if self._writer else columns
        self._misses = torch.zeros(experts, size, columns, device=block.device)
        """`Σ miss inputᵀ` over tokens. A writer's miss is in its outputs, and any other's in its inputs."""

    def add(self, expert: int, inputs: Tensor, miss: Tensor | None) -> None:
        inputs = narrowed(inputs.flatten(0, -2))
        self._inputs.add(expert, inputs)
        if miss is not None and miss.shape[-1] == self._misses.shape[1]:
            self._misses[expert] += narrowed(miss.flatten(0, -2)).T @ inputs

    def round(self, gradients: dict[str, Moments], keep: Keep) -> None:
        targets = self._block.quantized(self._group)
        results: dict[str, list[Rounded]] = {target.name: [] for target in targets}
        sites = {site.expert: site for site in self._block.taps.sites.values() if site.group == self._group}
        for experts in self._inputs.slabs(targets[0].shape[1]):
            group_size = None
            for target in targets:
                assert target.width
                if target.width.group_size != group_size:
                    group_size = target.width.group_size
                    feedback = self._inputs.feedback(experts, INPUT_DAMPING, group_size)
                    slopes = feedback.divide(self._misses[experts]).mul_(CORRECTION)
                weights = target.read(experts, self._block.device)
                if self._writer:
                    weights += slopes[:, self._writer.rows[target.name]]
                else:
                    weights += narrowed(weights) @ narrowed(slopes)
                effects = gradients.get(target.name)
                outputs = effects.feedback(experts, OUTPUT_DAMPING) if effects else None
                rounded = round_weights(weights, feedback, outputs, target.width, target.dtype)
                results[target.name].append(rounded)
                for expert, values in enumerate(rounded.values(), experts.start):
                    if expert in sites:
                        sites[expert].replace(target.name, values)
        for target in targets:
            keep(target, results[target.name])
