"""Run the source over the text once, and keep what it takes to run any block again by itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.head import HeadPass
from mlx_assay.quantize.calibration.taps import Taps
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.reference.model import Reference

# Windows in a batch. Each expert sees only a share of them, and small products are slow.
BATCH, EXPERT_BATCH = 2, 6


class _BlocksDone(Exception):
    """The head takes the tokens in smaller runs."""


class Tape:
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
        self.head = HeadPass(reference, head)
        self.continues: dict[int, bool] = {}
        """Whether a block's input is the output of the block before it."""
        self._work = work
        self._calls: dict[int, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}
        self._padding: dict[torch.nn.Module, tuple[None, ...] | None] = {}
        """For a block that returns a tuple, a None for each thing that follows its hidden states."""
        with _fast_products(reference.blocks):
            outputs = self._record(advance)
        with _fast_products([head]):
            self.gradients = self.head.gradients(self.batches, outputs, self._as_output)
        """At the last block's output, for each batch."""
        self.layers = [index for index, calls in self._calls.items() if len(calls) == len(self.batches)]
        """The blocks that text goes through."""

    def inputs(self, layer: int) -> list[Tensor]:
        """The source's hidden states before a block, for each batch, in bfloat16."""
        return self._work.load(f"inputs-{layer}")

    @contextmanager
    def tapped(self, layer: int, targets: Sequence[Target]) -> Iterator[Taps]:
        block = self.reference.blocks[layer]
        with self.reference.loaded(block), closing(Taps(block, targets)) as taps:
            yield taps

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

    def _as_output(self, block: torch.nn.Module, hidden: Tensor) -> Any:
        padding = self._padding[block]
        return hidden if padding is None else (hidden, *padding)


@contextmanager
def _fast_products(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Tap each of these modules from its first call until another's, so that its products are narrowed."""
    tapped: dict[torch.nn.Module, Taps] = {}

    def untap() -> None:
        while tapped:
            tapped.popitem()[1].close()

    def tap(module: torch.nn.Module, _: Any) -> None:
        if module not in tapped:
            untap()
            tapped[module] = Taps(module)

    with ExitStack() as stack:
        stack.callback(untap)
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(tap))
        yield


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
