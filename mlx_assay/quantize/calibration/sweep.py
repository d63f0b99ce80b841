"""Quantize one block, on the inputs that the quantized blocks before it give."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from mlx_assay.quantize.calibration import moments
from mlx_assay.quantize.calibration.moments import Moments, token_weights
from mlx_assay.quantize.calibration.rounding import Rounded, round_weights
from mlx_assay.quantize.calibration.stages import find_stages, find_writers
from mlx_assay.quantize.calibration.survey import Survey
from mlx_assay.quantize.calibration.tape import Tape
from mlx_assay.quantize.calibration.taps import Group, Site, Taps, multiply
from mlx_assay.quantize.calibration.target import Target

# The share of the fitted correction that is applied. All of it would fit the text's accidents too.
CORRECTION = 0.75

Keep = Callable[[Target, list[Rounded]], None]


class _StageSeen(Exception):
    """The rest of the block need not run."""


def quantize_block(
    tape: Tape, layer: int, targets: Sequence[Target], survey: Survey, stream: list[Tensor], keep: Keep
) -> None:
    """`stream` goes from the quantized model's inputs of this block to its outputs, in place."""
    exact = tape.inputs(layer)
    by_name = {target.name: target for target in targets}
    plain = {target.name for target in targets if target.shape[0] == 1}
    with tape.tapped(layer, targets) as taps:
        stages = find_stages(tape, layer, taps, exact[0])
        writers = find_writers(tape, layer, taps, exact[0], plain)
        for position, groups in enumerate(stages, 1):
            if groups := [group for group in groups if any(by_name[name].width for name in group)]:
                later = {group for rest in stages[position:] for group in rest}
                stage = _Stage(taps, groups, later, by_name, writers, survey)
                for batch, hidden in enumerate(stream):
                    stage.observe(partial(tape.run, layer, batch), batch, exact[batch], hidden)
                stage.round(keep)
        taps.handler = lambda site, inputs: multiply(inputs, site.rounded)
        for batch, hidden in enumerate(stream):
            stream[batch] = tape.run(layer, batch, hidden)


class _Stage:
    """Products that take the same inputs, and so can be quantized at once."""

    def __init__(
        self,
        taps: Taps,
        groups: list[Group],
        later: set[Group],
        targets: dict[str, Target],
        writers: dict[Site, float],
        survey: Survey,
    ) -> None:
        self._taps, self._targets, self._writers, self._survey = taps, targets, writers, survey
        self._later = later
        self._typical = {group: survey.typical_energy(group) for group in groups}
        device = next(iter(taps.sites.values())).exact.device
        self._inputs = {group: Moments.of_inputs(*targets[group[0]].shape[::2], device) for group in groups}
        self._misses = {
            name: torch.zeros(targets[name].shape, device=device)
            for group in groups
            for name in group
            if targets[name].width
        }
        """`Σ weight · (wanted output - output) inputᵀ` over tokens, for each target."""

    def observe(self, run: Callable[[Tensor], Tensor], batch: int, exact: Tensor, hidden: Tensor) -> None:
        """Run a batch through the source's block and then through the partly quantized one."""
        wanted: dict[Site, Tensor] = {}
        drift = (exact.float() - hidden).flatten(0, -2)
        same_routing = False

        def source(site: Site, inputs: Tensor) -> Tensor:
            outputs = multiply(inputs, site.exact)
            if site.group in self._inputs or site in self._writers or self._routes(site):
                wanted.setdefault(site, outputs.clone())
            return outputs

        def quantized(site: Site, inputs: Tensor) -> Tensor:
            nonlocal same_routing
            outputs = multiply(inputs, site.rounded)
            goal = wanted.pop(site, None)
            if goal is None or goal.shape != outputs.shape or (self._is_expert(site) and not same_routing):
                goal = outputs
            miss = (goal - outputs).flatten(0, -2)
            if gain := self._writers.get(site):
                # What is added to the residual stream can also undo the error that is in it already.
                miss = drift.add_(miss, alpha=gain) / gain
            if site.group in self._inputs:
                self._add(site, batch, inputs.flatten(0, -2), miss)
            if self._routes(site):
                # The source's routing gives each expert the same tokens in both runs.
                same_routing = True
                return goal
            return outputs

        self._run(run, exact, source)
        self._run(run, hidden, quantized)

    def round(self, keep: Keep) -> None:
        for group, inputs in self._inputs.items():
            targets = [self._targets[name] for name in group if name in self._misses]
            results: dict[str, list[Rounded]] = {target.name: [] for target in targets}
            sites = {site.expert: site for site in self._taps.sites.values() if site.group == group}
            for experts in inputs.slabs(targets[0].shape[1]):
                feedback = inputs.feedback(experts, moments.INPUT_DAMPING)
                for target in targets:
                    assert target.width
                    weights = target.read(experts, inputs.sums.device)
                    weights.add_(feedback.divide(self._misses[target.name][experts]), alpha=CORRECTION)
                    gradients = self._survey.outputs.get(target.name)
                    outputs = gradients.feedback(experts, moments.OUTPUT_DAMPING) if gradients else None
                    rounded = round_weights(weights, feedback, outputs, target.width, target.dtype)
                    results[target.name].append(rounded)
                    for expert, values in enumerate(rounded.values(), experts.start):
                        if expert in sites:
                            sites[expert].replace(target.name, values)
            for target in targets:
                keep(target, results[target.name])

    def _run(
        self, run: Callable[[Tensor], Tensor], hidden: Tensor, product: Callable[[Site, Tensor], Tensor]
    ) -> None:
        """Run as little of the block as this stage depends on."""
        unseen = set(self._inputs)

        def handler(site: Site, inputs: Tensor) -> Tensor:
            # One expert's later products come before the next expert's earlier ones.
            if site.group in self._later:
                return inputs.new_zeros(*inputs.shape[:-1], len(site.exact))
            outputs = product(site, inputs)
            if not self._is_expert(site):
                unseen.discard(site.group)
            if not unseen:
                raise _StageSeen
            return outputs

        self._taps.handler = handler
        with suppress(_StageSeen):
            run(hidden)

    def _add(self, site: Site, batch: int, inputs: Tensor, miss: Tensor) -> None:
        energies = self._survey.energies.get((site.group, site.expert, batch))
        if energies is None or len(energies) != len(inputs):
            # Other tokens were routed here when the gradients were taken.
            energies = inputs.new_full((len(inputs),), self._typical[site.group])
        weights = token_weights(energies, inputs)
        self._inputs[site.group].add_inputs(site.expert, inputs, weights)
        dtype = site.exact.dtype
        products = miss.to(dtype).T @ (inputs * weights[:, None]).to(dtype)
        for name in site.rows.keys() & self._misses:
            self._misses[name][site.expert] += products[site.rows[name]]

    def _routes(self, site: Site) -> bool:
        return any(self._targets[name].is_router for name in site.rows)

    def _is_expert(self, site: Site) -> bool:
        return any(self._targets[name].shape[0] > 1 for name in site.rows)
