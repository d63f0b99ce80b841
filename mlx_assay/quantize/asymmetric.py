"""Quantize one block, so that from the quantized model's inputs it gives the source's outputs.

GPTAQ (arXiv 2504.02692) calls this objective asymmetric calibration. The block runs once for each batch. A
pass waits before each weight that is not rounded yet, until all passes have shown that weight their inputs.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlx_assay.quantize.admm import Spectrum, refine
from mlx_assay.quantize.calibration.effort import Effort
from mlx_assay.quantize.calibration.matmuls import (
    Interceptor,
    Matmul,
    add_product,
    multiply,
    narrowed,
    squared_norm,
)
from mlx_assay.quantize.calibration.replay import Replay
from mlx_assay.quantize.calibration.structure import Stage, find_remainder, find_stages, find_writers
from mlx_assay.quantize.calibration.target import Rounded, Target
from mlx_assay.quantize.gptq import round_weights
from mlx_assay.quantize.hessian import INPUT_DAMPING, OUTPUT_DAMPING, Hessian
from mlx_assay.reference.turns import Turns
from mlx_assay.upstream.torch_dispatch import tree_map

# The share of the fitted correction that is applied. All of it would fit the text's accidents too.
CORRECTION = 0.5
# The most that a token's miss counts for, as a multiple of the median one.
_MOST_MISS = 4

Keep = Callable[[Target, list[Rounded]], None]


def quantize_block(
    replay: Replay,
    layer: int,
    targets: Sequence[Target],
    fisher: dict[str, Hessian],
    stream: list[Tensor],
    effort: Effort,
    keep: Keep,
) -> None:
    """`stream` goes from the quantized model's inputs of this block to its outputs, in place."""
    with replay.intercepted(layer, targets) as interceptor:
        block = _Block(replay, layer, interceptor, targets)
        block.run(stream, lambda fit: fit.round(fisher, effort, keep))


class _Seen(Exception):
    """The rest of the block, or of a module, need not run."""


class _Block:
    def __init__(
        self, replay: Replay, layer: int, interceptor: Interceptor, targets: Sequence[Target]
    ) -> None:
        self.interceptor, self.device = interceptor, replay.reference.device
        self.targets = {target.name: target for target in targets}
        self.call = partial(replay.run, layer)
        self.stages = find_stages(replay, layer, interceptor, self.targets)
        plain = {name for name, target in self.targets.items() if target.shape[0] == 1}
        self.writers = find_writers(replay, layer, interceptor, plain)
        self.unrounded = {group for stage in self.stages for group in stage.groups}
        self.fits: dict[Stage, _Fit] = {}
        self._inputs, self._ends = replay.inputs(layer), self._last_writers_ends(replay, layer)
        self._current: _Pass

    def _last_writers_ends(self, replay: Replay, layer: int) -> list[Tensor]:
        """For each batch, the source's input plus all that the writers add, if the forward pass shows it.

        Then the source need not run as far as its last writer, which in a usual block saves the whole MLP.
        """
        following = replay.layers[replay.layers.index(layer) + 1 :]
        if not (
            self.stages and self.writer(self.stages[-1]) and following and replay.continues[following[0]]
        ):
            return []
        if len(self.stages) < 2 or any(stage.has_experts for stage in self.stages):
            return []
        remainder = find_remainder(replay, layer, self.interceptor, self.writers)
        return [] if remainder is None else [hidden - remainder for hidden in replay.inputs(following[0])]

    def writer(self, stage: Stage) -> Matmul | None:
        return next((matmul for matmul in self.writers if stage.groups == (matmul.group,)), None)

    def routes(self, matmul: Matmul) -> bool:
        return any(self.targets[name].is_router for name in matmul.rows)

    def run(self, stream: list[Tensor], round_fit: Callable[["_Fit"], None]) -> None:
        def round_stage(number: str) -> None:
            stage = self.stages[int(number)]
            round_fit(self.fits.pop(stage))
            self.unrounded.difference_update(stage.groups)

        turns = Turns([str(number) for number in range(len(self.stages))], round_stage, lambda _: None)

        def before(module: torch.nn.Module, arguments: Any, keywords: Any) -> None:
            own = self._current
            for number, stage in enumerate(() if own.observed else self.stages):
                if stage.module is module and stage.groups[0] in self.unrounded:
                    if stage not in self.fits:
                        self.fits[stage] = _Fit(self, stage)
                    own.observe(stage, *tree_map(_copied, (arguments, keywords)))
                    turns.need(str(number))
                    self._resume(own)

        def forward(batch: int) -> None:
            end = self._ends.pop(0) if self._ends else None
            self._current = own = _Pass(self)
            own.record(batch, self._inputs.pop(0), end, stream[batch])
            self._resume(own)
            stream[batch] = self.call(batch, stream[batch])

        with ExitStack() as hooks:
            for module in {stage.module for stage in self.stages}:
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            turns.run([partial(forward, batch) for batch in range(len(stream))])

    def _resume(self, own: "_Pass") -> None:
        self._current, self.interceptor.handler = own, own.product


class _Pass:
    """One batch on its way through the partly quantized block, and what the source's block did with it."""

    def __init__(self, block: _Block) -> None:
        self._block = block
        self.observed: Stage | bool = False
        """The stage that is being shown its inputs. True while the source runs."""
        self._taken: dict[Matmul, Tensor] = {}
        """The source's inputs of each stage that is no writer."""
        self._given: dict[Matmul, Tensor] = {}
        """The source's outputs of writers and routers, `[tokens, outputs]`."""
        self._drift = torch.empty(0)
        """The source's residual stream less ours, `[tokens, hidden]`."""
        self._is_routed = False

    def record(self, batch: int, exact: Tensor, end: Tensor | None, hidden: Tensor) -> None:
        block = self._block
        leads = {stage.groups[0] for stage in block.stages if not block.writer(stage)}
        last = block.writer(block.stages[-1]) if end is not None else None
        due = leads | {matmul.group for matmul in block.writers if matmul is not last}

        def product(matmul: Matmul, inputs: Tensor) -> Tensor:
            due.discard(matmul.group)
            if matmul.group in leads:
                self._taken.setdefault(matmul, inputs.to(matmul.exact.dtype, copy=True))
                if last and not due and matmul not in block.writers:
                    raise _Seen
            outputs = multiply(inputs, matmul.exact)
            if matmul in block.writers or block.routes(matmul):
                self._given.setdefault(matmul, outputs.flatten(0, -2).to(matmul.exact.dtype, copy=True))
            return outputs

        self.observed, block.interceptor.handler = True, product
        with suppress(_Seen):
            block.call(batch, exact)
        self.observed, self._drift = False, (exact - hidden).flatten(0, -2)
        if last and end is not None and last not in self._given:
            others = (block.writers[each] * self._given[each] for each in block.writers if each is not last)
            self._given[last] = ((end - exact).flatten(0, -2) - sum(others)) / block.writers[last]

    def observe(self, stage: Stage, arguments: Any, keywords: Any) -> None:
        """Call the stage's module only to see what reaches its products."""
        held = self._drift, dict(self._given)
        self.observed = stage
        with suppress(_Seen):
            stage.module(*arguments, **keywords)
        self.observed = False
        self._drift, self._given = held

    def product(self, matmul: Matmul, inputs: Tensor) -> Tensor:
        block, stage = self._block, self.observed
        if isinstance(stage, Stage) and matmul.group in block.unrounded:
            if matmul.group == stage.groups[0]:
                block.fits[stage].add(matmul.expert, inputs, self._miss(stage, matmul, inputs))
                if not stage.has_experts:
                    raise _Seen
            # One expert's later products come before the next expert's earlier ones.
            return inputs.new_zeros(*inputs.shape[:-1], len(matmul.exact))
        if block.routes(matmul) and matmul in self._given:
            # The source's routing gives each expert the same tokens in both runs.
            self._is_routed = True
            return self._given.pop(matmul).to(torch.float32, copy=True).view(*inputs.shape[:-1], -1)
        outputs = multiply(inputs, matmul.rounded)
        if matmul in block.writers and matmul in self._given:
            missed = self._given.pop(matmul) - outputs.flatten(0, -2)
            self._drift = self._drift.add(missed, alpha=block.writers[matmul])
        return outputs

    def _miss(self, stage: Stage, matmul: Matmul, inputs: Tensor) -> Tensor | None:
        """A writer's miss is in its outputs, and any other's in its inputs."""
        if matmul is self._block.writer(stage):
            # What is added to the residual stream can also undo the error that is in it already.
            wanted = self._given[matmul].add(self._drift, alpha=1 / self._block.writers[matmul])
            return wanted.sub_(multiply(inputs.flatten(0, -2), matmul.exact))
        taken = self._taken.pop(matmul, None)
        if taken is None or taken.shape != inputs.shape or (stage.has_experts and not self._is_routed):
            return None
        return taken - inputs


class _Fit:
    """The weights of one stage, fitted to the source's outputs from the quantized model's inputs.

    The least-squares correction is computed in one step, and the corrected weight goes to GPTQ.
    """

    def __init__(self, block: _Block, stage: Stage) -> None:
        self._block, self._stage, self._writer = block, stage, block.writer(stage)
        experts, _, columns = block.targets[stage.groups[0][0]].shape
        self._inputs = Hessian.empty(experts, 1, columns, block.device)
        size = len(self._writer.exact) if self._writer else columns
        self._misses = torch.zeros(experts, size, columns, device=block.device)
        """`Σ miss inputᵀ` over tokens."""

    def add(self, expert: int, inputs: Tensor, miss: Tensor | None) -> None:
        inputs = inputs.flatten(0, -2)
        narrow = narrowed(inputs)
        self._inputs.add(expert, narrow)
        if miss is not None:
            add_product(self._misses[expert], narrowed(_clipped(miss.flatten(0, -2), inputs)), narrow)

    def round(self, fisher: dict[str, Hessian], effort: Effort, keep: Keep) -> None:
        block = self._block
        targets = [block.targets[name] for group in self._stage.groups for name in group]
        targets = [target for target in targets if target.width]
        results: dict[str, list[Rounded]] = {target.name: [] for target in targets}
        matmuls = {
            (name, each.expert): each for each in block.interceptor.matmuls.values() for name in each.rows
        }
        for experts in self._inputs.slabs(targets[0].shape[1]):
            group_size = None
            for target in targets:
                assert target.width
                if target.width.group_size != group_size:
                    group_size = target.width.group_size
                    cholesky = self._inputs.cholesky(experts, INPUT_DAMPING, group_size)
                    slopes = cholesky.divide(self._misses[experts]).mul_(CORRECTION)
                    spectrum = Spectrum.of(cholesky) if effort.block_steps else None
                weights = target.read(experts, block.device)
                if self._writer:
                    weights += slopes[:, self._writer.rows[target.name]]
                else:
                    weights += narrowed(weights) @ narrowed(slopes)
                factor = fisher.get(target.name)
                damping = OUTPUT_DAMPING._replace(mean=effort.output_floor)
                outputs = factor.cholesky(experts, damping) if factor else None
                rounded = round_weights(weights, cholesky, outputs, target.width, target.dtype, effort)
                if spectrum:
                    rows, steps = Spectrum.of(outputs) if outputs else None, effort.block_steps
                    rounded = refine(weights, rounded, spectrum, rows, target.width, target.dtype, steps)
                results[target.name].append(rounded)
                for expert, values in enumerate(rounded.values(), experts.start):
                    if matmul := matmuls.get((target.name, expert)):
                        matmul.replace(target.name, values)
        for target in targets:
            keep(target, results[target.name])


def _clipped(misses: Tensor, inputs: Tensor) -> Tensor:
    """Shorten each token's miss that is far larger than its input could explain, as Huber's loss does.

    An attention sink's stream is thousands of times as large as other tokens' (Sun et al., "Massive
    Activations", arXiv 2402.17762), and so is its error. Least squares would spread that over every token.
    """
    ratios = (squared_norm(misses) / squared_norm(inputs)).sqrt()
    return misses * (_MOST_MISS * ratios.median() / ratios).nan_to_num_(1).clamp_(max=1)[:, None]


def _copied(value: Any) -> Any:
    """Some modules change their arguments in place."""
    return value.clone() if isinstance(value, Tensor) else value
