"""`--method calibrated`: quantize a whole model against text, with one block in memory at a time.

1. A forward pass records each block's inputs (`calibration/replay.py`).
2. A backward pass estimates each weight's Fisher factor (`fisher.py`).
3. A second forward pass quantizes the embedding and the head, and then each block in turn (`gptq.py`).

In the last pass, a layer gets the inputs of the model as quantized so far, and is fitted to the outputs of
the source. GPTAQ (arXiv 2504.02692) calls this objective asymmetric calibration.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from mlx_assay.devices.torch_operations import spot_checks
from mlx_assay.quantize.calibration.matmuls import Group, Interceptor, Matmul, multiply, narrowed
from mlx_assay.quantize.calibration.replay import Replay, find_stages, find_writers
from mlx_assay.quantize.calibration.target import Rounded, Target, in_layer, slabs
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.quantize.fisher import HeadFisher, block_factors, embedding_factors
from mlx_assay.quantize.gptq import round_weights
from mlx_assay.quantize.hessian import INPUT_DAMPING, OUTPUT_DAMPING, TABLE_DAMPING, Hessian
from mlx_assay.reference.model import Reference

# The share of the time that each pass takes.
_FORWARD, _BACKWARD, _QUANTIZING = 0.12, 0.25, 0.63

# The share of the fitted correction that is applied. All of it would fit the text's accidents too.
CORRECTION = 0.5

# GPTQ makes very many small calls, and watching slows each. So on a GPU one block in this many is checked.
_CHECKED_BLOCKS = 8

Keep = Callable[[Target, list[Rounded]], None]


@torch.no_grad()
def quantize_model(
    reference: Reference,
    windows: list[list[int]],
    targets: Sequence[Target],
    folder: Path,
    advance: Callable[[float], None],
) -> None:
    """Keep each target that the text reaches in `folder`, going on from whatever a killed run left there."""
    work, checked = Workspace(folder, reference.device), spot_checks(reference.device)
    work.claim()
    # A step is a block of the backward pass, or the tables, or a block of the last pass.
    done, states = work.load("position") or (0, None)
    count = max(len(reference.blocks), 1)
    shares = [*[_BACKWARD / count] * count, 0, *[_QUANTIZING / count] * count]
    left = _FORWARD + sum(shares[done:])
    with checked:
        replay = Replay(reference, windows, work, lambda share: advance(_FORWARD * share / left))
        head = HeadFisher(replay)
    layers, states = replay.layers, states or head.gradients
    for step, layer in enumerate([*reversed(layers), None, *layers]):
        if step < done:
            continue
        if layer is None:
            with checked:
                states = _quantize_tables(replay, head, in_layer(targets, None), states, work)
        elif step < len(layers):
            with checked:
                fisher = block_factors(replay, layer, in_layer(targets, layer), states).outputs
            work.save(f"fisher-{layer}", {name: (each.sums, each.counts) for name, each in fisher.items()})
        else:
            if not replay.continues[layer]:
                states = [hidden.float() for hidden in replay.inputs(layer)]
            fisher = {name: Hessian(*parts) for name, parts in work.load(f"fisher-{layer}").items()}
            with checked if layer in (*layers[::_CHECKED_BLOCKS], layers[-1]) else nullcontext():
                quantize_block(replay, layer, in_layer(targets, layer), fisher, states, work.keep)
        work.save("position", (step + 1, states))
        advance(shares[step] / left)
        if step > len(layers):
            work.discard(f"fisher-{layer}")
            work.discard(f"inputs-{layer}")


def _quantize_tables(
    replay: Replay, head: HeadFisher, targets: Sequence[Target], gradients: list[Tensor], work: Workspace
) -> list[Tensor]:
    """Quantize the embedding and the head. The result is the first block's input in the quantized model."""
    stream = [hidden.float() for hidden in replay.inputs(replay.layers[0])]
    for target, columns, _, gain in embedding_factors(replay, head, targets, gradients):
        assert target.width
        cholesky = columns.cholesky(slice(0, 1), TABLE_DAMPING, target.width.group_size)
        results = []
        for rows in slabs(*target.shape[1:]):
            weights = target.read_rows(rows.start, rows.stop, replay.reference.device)
            results.append(round_weights(weights[None], cholesky, None, target.width, target.dtype))
            if gain:
                errors = results[-1].values()[0] - weights
                for ids, hidden in zip(replay.batches, stream, strict=True):
                    here = (rows.start <= ids) & (ids < rows.stop)
                    hidden[here] += gain * errors[ids[here] - rows.start]
        work.keep(target, results)
    return stream


class _StageSeen(Exception):
    """The rest of the block need not run."""


def quantize_block(
    replay: Replay,
    layer: int,
    targets: Sequence[Target],
    fisher: dict[str, Hessian],
    stream: list[Tensor],
    keep: Keep,
) -> None:
    """`stream` goes from the quantized model's inputs of this block to its outputs, in place."""
    with replay.intercepted(layer, targets) as interceptor:
        block = _PartlyQuantizedBlock(replay, layer, interceptor, {target.name: target for target in targets})
        for position, groups in enumerate(block.stages, 1):
            fits = {group: _MatmulFit(block, group) for group in groups if block.quantized(group)}
            later = {group for rest in block.stages[position:] for group in rest}
            for batch, hidden in enumerate(stream if fits else ()):
                block.observe(batch, hidden, fits, later)
            while fits:
                fits.popitem()[1].round(fisher, keep)
        interceptor.handler = lambda matmul, inputs: multiply(inputs, matmul.rounded)
        for batch, hidden in enumerate(stream):
            stream[batch] = replay.run(layer, batch, hidden)


class _PartlyQuantizedBlock:
    """A block that is partly quantized, and what the source's block did with the same text."""

    def __init__(
        self, replay: Replay, layer: int, interceptor: Interceptor, targets: dict[str, Target]
    ) -> None:
        self.interceptor, self.targets, self.device = interceptor, targets, replay.reference.device
        self._run = partial(replay.run, layer)
        self._exact = replay.inputs(layer)
        self.stages = find_stages(replay, layer, interceptor, self._exact[0])
        plain = {name for name, target in targets.items() if target.shape[0] == 1}
        self.writers = find_writers(replay, layer, interceptor, self._exact[0], plain)
        self._source = [self._record(batch) for batch in range(len(self._exact))]

    def quantized(self, group: Group) -> list[Target]:
        return [self.targets[name] for name in group if self.targets[name].width]

    def observe(self, batch: int, hidden: Tensor, fits: dict[Group, "_MatmulFit"], later: set[Group]) -> None:
        """Run as much of the block as the fits depend on, and show them what reaches their products."""
        source_inputs, source_outputs = map(dict, self._source[batch])
        drift = self._exact[batch].float() - hidden
        unseen = set(fits)
        same_routing = False

        def product(matmul: Matmul, inputs: Tensor) -> Tensor:
            nonlocal same_routing
            is_expert = any(self.targets[name].shape[0] > 1 for name in matmul.rows)
            outputs = None
            if matmul in self.writers and matmul in source_outputs and matmul.group not in later:
                outputs = multiply(inputs, matmul.rounded)
                drift.add_(source_outputs.pop(matmul) - outputs, alpha=self.writers[matmul])
            if matmul.group in fits:
                wanted = source_inputs.pop(matmul, None)
                if outputs is not None:
                    # What is added to the residual stream can also undo the error that is in it already.
                    miss = drift / self.writers[matmul]
                elif wanted is not None and wanted.shape == inputs.shape and (same_routing or not is_expert):
                    miss = wanted - inputs
                else:
                    miss = None
                fits[matmul.group].add(matmul.expert, inputs, miss)
                if not is_expert:
                    unseen.discard(matmul.group)
                if not unseen:
                    raise _StageSeen
            if self._routes(matmul) and matmul in source_outputs:
                # The source's routing gives each expert the same tokens in both runs.
                same_routing = True
                return source_outputs.pop(matmul).to(torch.float32, copy=True)
            if outputs is not None:
                return outputs
            # One expert's later products come before the next expert's earlier ones.
            if matmul.group in fits or matmul.group in later:
                return inputs.new_zeros(*inputs.shape[:-1], len(matmul.exact))
            return multiply(inputs, matmul.rounded)

        self.interceptor.handler = product
        with suppress(_StageSeen):
            self._run(batch, hidden)

    def _record(self, batch: int) -> tuple[dict[Matmul, Tensor], dict[Matmul, Tensor]]:
        """The outputs of writers and routers, and the inputs of the other products."""
        taken: dict[Matmul, Tensor] = {}
        given: dict[Matmul, Tensor] = {}
        last = narrow = torch.empty(0)

        def product(matmul: Matmul, inputs: Tensor) -> Tensor:
            nonlocal last, narrow
            if inputs is not last:
                last, narrow = inputs, inputs.to(matmul.exact.dtype, copy=True)
            outputs = multiply(narrow, matmul.exact)
            if matmul in self.writers or self._routes(matmul):
                given.setdefault(matmul, outputs.to(matmul.exact.dtype, copy=True))
            if matmul not in self.writers and self.quantized(matmul.group):
                taken.setdefault(matmul, narrow)
            return outputs

        self.interceptor.handler = product
        self._run(batch, self._exact[batch])
        return taken, given

    def _routes(self, matmul: Matmul) -> bool:
        return any(self.targets[name].is_router for name in matmul.rows)


class _MatmulFit:
    """Asymmetric calibration of one matmul: fit the source's outputs from the quantized model's inputs.

    The least-squares correction is computed in one step, and the corrected weight goes to GPTQ.
    """

    def __init__(self, block: _PartlyQuantizedBlock, group: Group) -> None:
        self._block, self._group = block, group
        self._writer = next((matmul for matmul in block.writers if matmul.group == group), None)
        experts, _, columns = block.targets[group[0]].shape
        self._inputs = Hessian.empty(experts, 1, columns, block.device)
        size = len(self._writer.exact) if self._writer else columns
        self._misses = torch.zeros(experts, size, columns, device=block.device)
        """`Σ miss inputᵀ` over tokens. A writer's miss is in its outputs, and any other's in its inputs."""

    def add(self, expert: int, inputs: Tensor, miss: Tensor | None) -> None:
        inputs = narrowed(inputs.flatten(0, -2))
        self._inputs.add(expert, inputs)
        if miss is not None and miss.shape[-1] == self._misses.shape[1]:
            self._misses[expert] += narrowed(miss.flatten(0, -2)).T @ inputs

    def round(self, fisher: dict[str, Hessian], keep: Keep) -> None:
        targets = self._block.quantized(self._group)
        results: dict[str, list[Rounded]] = {target.name: [] for target in targets}
        matmuls = {
            matmul.expert: matmul
            for matmul in self._block.interceptor.matmuls.values()
            if matmul.group == self._group
        }
        for experts in self._inputs.slabs(targets[0].shape[1]):
            group_size = None
            for target in targets:
                assert target.width
                if target.width.group_size != group_size:
                    group_size = target.width.group_size
                    cholesky = self._inputs.cholesky(experts, INPUT_DAMPING, group_size)
                    slopes = cholesky.divide(self._misses[experts]).mul_(CORRECTION)
                weights = target.read(experts, self._block.device)
                if self._writer:
                    weights += slopes[:, self._writer.rows[target.name]]
                else:
                    weights += narrowed(weights) @ narrowed(slopes)
                factor = fisher.get(target.name)
                outputs = factor.cholesky(experts, OUTPUT_DAMPING) if factor else None
                rounded = round_weights(weights, cholesky, outputs, target.width, target.dtype)
                results[target.name].append(rounded)
                for expert, values in enumerate(rounded.values(), experts.start):
                    if expert in matmuls:
                        matmuls[expert].replace(target.name, values)
        for target in targets:
            keep(target, results[target.name])
