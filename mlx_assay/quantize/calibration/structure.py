"""Find a block's structure by running it on a few tokens, whatever its modules are called."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.matmuls import Group, Interceptor, Matmul, exact_product, slope
from mlx_assay.quantize.calibration.replay import Replay
from mlx_assay.quantize.calibration.target import Target

# What a sum of a few terms may miss by, as a share of their size.
_SUM_TOLERANCE = 0.01


@dataclass(eq=False)
class Stage:
    """Products that take the same inputs, and that have a weight to round."""

    groups: tuple[Group, ...]
    module: torch.nn.Module
    """A call of this takes the first of them, for every expert."""
    has_experts: bool


def find_stages(
    replay: Replay, layer: int, interceptor: Interceptor, targets: Mapping[str, Target]
) -> list[Stage]:
    """In the order of their first use."""
    block = replay.reference.blocks[layer]
    stages: list[Stage] = []
    running: list[torch.nn.Module] = []
    last = None

    def watch(matmul: Matmul, inputs: Tensor) -> Tensor:
        nonlocal last
        shapes = [targets[name].shape for name in matmul.rows if targets[name].width]
        if shapes and not any(matmul.group in stage.groups for stage in stages):
            has_experts = shapes[0][0] > 1
            if inputs is last and has_experts == stages[-1].has_experts:
                stages[-1].groups += (matmul.group,)
            else:
                holders = (each for each in reversed(running) if _size(each) >= sum(map(math.prod, shapes)))
                stages.append(Stage((matmul.group,), next(holders, block), has_experts))
            last = inputs
        return exact_product(matmul, inputs)

    with ExitStack() as hooks:
        for module in block.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: running.append(module)))
            hooks.enter_context(module.register_forward_hook(lambda module, *_: running.remove(module)))
        interceptor.handler = watch
        replay.run_briefly(layer)
    # A pass that is inside a module cannot call that module again, so it waits outside.
    holders = {stage.module for stage in stages}
    for stage in stages:
        stage.module = max((each for each in holders if stage.module in each.modules()), key=_depth)
    return stages


def _size(module: torch.nn.Module) -> int:
    return sum(map(torch.numel, module.parameters()))


def _depth(module: torch.nn.Module) -> int:
    return len(list(module.modules()))


def find_writers(
    replay: Replay, layer: int, interceptor: Interceptor, plain: set[str]
) -> dict[Matmul, float]:
    """The matmuls of `plain` targets that add to the residual stream, each with its multiplier."""
    hidden = replay.brief_inputs[layer]
    size = hidden.shape[-1]
    probe = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)
    probe *= hidden.std()

    def answer(probed: Matmul | None, matmul: Matmul, inputs: Tensor) -> Tensor:
        shape = (*inputs.shape[:-1], size)
        if len(matmul.exact) != size:
            return exact_product(matmul, inputs)
        if matmul is probed and math.prod(shape) == probe.numel():
            return probe.clone().view(shape)
        return inputs.new_zeros(shape)

    def output(probed: Matmul | None) -> Tensor:
        interceptor.handler = partial(answer, probed)
        return replay.run_briefly(layer)

    silent = output(None)
    writers = {}
    for matmul in list(interceptor.matmuls.values()):
        if len(matmul.exact) == size and matmul.rows.keys() & plain:
            change = output(matmul) - silent
            gain = slope(probe, change)
            if (change - gain * probe).norm() < _SUM_TOLERANCE * change.norm():
                writers[matmul] = gain
    return writers


def find_remainder(
    replay: Replay, layer: int, interceptor: Interceptor, writers: Mapping[Matmul, float]
) -> Tensor | None:
    """What the block adds to the stream besides its writers, if that is the same for every token: biases."""
    written = []

    def watch(matmul: Matmul, inputs: Tensor) -> Tensor:
        outputs = exact_product(matmul, inputs)
        if matmul in writers:
            written.append(writers[matmul] * outputs.flatten(0, -2))
        return outputs

    interceptor.handler = watch
    rest = (replay.run_briefly(layer) - replay.brief_inputs[layer]).flatten(0, -2) - sum(written)
    if not written:
        return None
    remainder = rest.median(0).values
    sizes = sum(each.norm(dim=-1) for each in written)
    return remainder if ((rest - remainder).norm(dim=-1) <= _SUM_TOLERANCE * sizes).all() else None
