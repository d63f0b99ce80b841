"""Record one forward pass of the source, so that any block can be run again by itself.

Replaying a block also shows its structure: the order in which it uses its weights (`find_stages`), and which
of them write to the residual stream (`find_writers`).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.matmuls import Group, Interceptor, Matmul, exact_product, slope
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.reference.model import Reference

# Windows in a batch. Each expert sees only a share of them, and small products are slow.
BATCH, EXPERT_BATCH = 2, 6


class _BlocksDone(Exception):
    """The head takes the tokens in smaller runs."""


class Replay:
    """One forward pass of the source, with each block's inputs on disk and its other arguments in memory."""

    def __init__(
        self,
        reference: Reference,
        windows: list[list[int]],
        work: Workspace,
        advance: Callable[[float], None],
    ) -> None:
        self.reference = reference
        stacked = any(".experts." in name for name, _ in reference.model.named_parameters())
        self.batches = torch.tensor(windows, device=reference.device).split(
            EXPERT_BATCH if stacked else BATCH
        )
        self.tokens = sum(map(len, windows))
        head = reference.model.get_output_embeddings()
        if head is None or not reference.blocks:
            raise InputError("Calibration and budgets need a model that predicts text. Use --bits alone.")
        self.head = head
        self.continues: dict[int, bool] = {}
        """Whether a block's input is the output of the block before it."""
        self._work = work
        self._calls: dict[int, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}
        self._padding: dict[torch.nn.Module, tuple[None, ...] | None] = {}
        """For a block that returns a tuple, a None for each thing that follows its hidden states."""
        with narrowed_products(reference.blocks):
            self.outputs = self._record(advance)
        """The last block's output `[windows, tokens, hidden]`, for each batch."""
        self.layers = [index for index, calls in self._calls.items() if len(calls) == len(self.batches)]
        """The blocks that text goes through."""

    def inputs(self, layer: int) -> list[Tensor]:
        """The source's hidden states before a block, for each batch, in bfloat16."""
        return self._work.load(f"inputs-{layer}")

    @contextmanager
    def intercepted(self, layer: int, targets: Sequence[Target]) -> Iterator[Interceptor]:
        block = self.reference.blocks[layer]
        with self.reference.loaded(block), closing(Interceptor(block, targets)) as interceptor:
            yield interceptor

    def run(self, layer: int, batch: int, hidden: Tensor) -> Tensor:
        arguments, keywords = self._calls[layer][batch]
        # Some blocks add to their input in place.
        hidden = hidden.to(torch.float32, copy=True)
        return _hidden(self.reference.blocks[layer](hidden, *arguments, **keywords))

    def _record(self, advance: Callable[[float], None]) -> list[Tensor]:
        """The last block's outputs."""
        reference = self.reference
        pending: dict[int, list[Tensor]] = {}
        previous: list[Tensor] = []
        outputs: list[Tensor] = []

        def before(layer: int, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            keywords = dict(keywords)
            hidden = arguments[0] if arguments else keywords.pop("hidden_states")
            calls = self._calls.setdefault(layer, [])
            if not calls:
                self.continues[layer] = not previous or torch.equal(previous.pop(), hidden)
            calls.append((arguments[1:], keywords))
            pending.setdefault(layer, []).append(hidden.bfloat16())
            if len(calls) == len(self.batches):
                self._work.save(f"inputs-{layer}", pending.pop(layer))

        def after(layer: int, block: torch.nn.Module, _: Any, output: Any) -> None:
            advance(1 / (len(self.batches) * len(reference.blocks)))
            if len(self._calls[layer]) == 1:
                previous[:] = [_hidden(output).clone()]
                self._padding[block] = None if isinstance(output, Tensor) else (None,) * (len(output) - 1)
            if block is reference.blocks[-1]:
                outputs.append(_hidden(output))
                raise _BlocksDone

        def forward(ids: Tensor) -> None:
            with suppress(_BlocksDone):
                reference.model(input_ids=ids, use_cache=False)

        with ExitStack() as hooks:
            for layer, block in enumerate(reference.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(before, layer), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(after, layer)))
            reference.run([partial(forward, ids) for ids in self.batches])
        return outputs

    def as_output(self, block: torch.nn.Module, hidden: Tensor) -> Any:
        """What the block would return if it had computed these hidden states."""
        padding = self._padding[block]
        return hidden if padding is None else (hidden, *padding)


@contextmanager
def narrowed_products(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Run these modules' matmuls in the narrow dtype. Only the module that is running holds narrow copies."""
    wrapped: dict[torch.nn.Module, Interceptor] = {}

    def release() -> None:
        while wrapped:
            wrapped.popitem()[1].close()

    def intercept(module: torch.nn.Module, _: Any) -> None:
        if module not in wrapped:
            release()
            wrapped[module] = Interceptor(module)

    with ExitStack() as stack:
        stack.callback(release)
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(intercept))
        yield


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def find_stages(replay: Replay, layer: int, interceptor: Interceptor, hidden: Tensor) -> list[list[Group]]:
    """The groups in the order of their first use. Those in one stage take the same inputs."""
    stages: list[tuple[Tensor, list[Group]]] = []

    def watch(matmul: Matmul, inputs: Tensor) -> Tensor:
        if matmul.rows and not any(matmul.group in groups for _, groups in stages):
            if not stages or stages[-1][0] is not inputs:
                stages.append((inputs, []))
            stages[-1][1].append(matmul.group)
        return exact_product(matmul, inputs)

    interceptor.handler = watch
    replay.run(layer, 0, hidden)
    return [groups for _, groups in stages]


def find_writers(
    replay: Replay, layer: int, interceptor: Interceptor, hidden: Tensor, plain: set[str]
) -> dict[Matmul, float]:
    """The matmuls of `plain` targets that add to the residual stream, each with its multiplier."""
    size = hidden.shape[-1]
    probe = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)
    probe *= hidden.float().std()

    def answer(probed: Matmul | None, matmul: Matmul, inputs: Tensor) -> Tensor:
        shape = (*inputs.shape[:-1], size)
        if len(matmul.exact) != size:
            return exact_product(matmul, inputs)
        if matmul is probed and shape == probe.shape:
            return probe.clone()
        return inputs.new_zeros(shape)

    def output(probed: Matmul | None) -> Tensor:
        interceptor.handler = partial(answer, probed)
        return replay.run(layer, 0, hidden)

    silent = output(None)
    writers = {}
    for matmul in [
        matmul
        for matmul in interceptor.matmuls.values()
        if len(matmul.exact) == size and matmul.rows.keys() & plain
    ]:
        change = output(matmul) - silent
        gain = slope(probe, change)
        if (change - gain * probe).norm() < 0.01 * change.norm():
            writers[matmul] = gain
    return writers
