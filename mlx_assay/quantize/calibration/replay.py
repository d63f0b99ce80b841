"""Record one forward pass of the source, so that any block can be run again by itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.matmuls import Interceptor
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.reference.model import Reference

# Tokens in a batch. Each expert sees only a share of them, and small products are slow.
BATCH_TOKENS, EXPERT_BATCH_TOKENS = 1024, 3072
_BRIEF_TOKENS = 16

Batch = dict[str, Tensor]
"""A model's keyword arguments."""
Examples = Sequence[list[int]] | Sequence[Batch]
"""Windows of tokens of one length, or batches for a model that takes more than tokens."""
ModuleContext = Callable[[torch.nn.Module], AbstractContextManager[Any]]


class _BlocksDone(Exception):
    """The head takes the tokens in smaller runs."""


class Replay:
    """One forward pass of the source, with each block's inputs on disk and its other arguments in memory."""

    def __init__(
        self,
        reference: Reference,
        examples: Examples,
        work: Workspace | None,
        advance: Callable[[float], None],
        context: ModuleContext | None = None,
    ) -> None:
        """A block runs all its batches within `context(block)`. With no workspace, none can be run again."""
        self.reference = reference
        if not reference.blocks:
            raise InputError("Calibration and budgets need a model that is made of blocks. Use --bits alone.")
        self.batches, self._brief = _batched(examples, reference)
        self.brief_inputs: dict[int, Tensor] = {}
        """Each block's input for one short example, which is enough to show its structure."""
        self.continues: dict[int, bool] = {}
        """Whether a block's input is the output of the block before it."""
        self._work = work
        self._calls: dict[int, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}
        self._padding: dict[torch.nn.Module, tuple[None, ...] | None] = {}
        """For a block that returns a tuple, a None for each thing that follows its hidden states."""
        with while_running(reference.blocks, context or _narrowed):
            self.outputs = self._record(advance)
        """The last block's output `[windows, tokens, hidden]`, for each batch."""
        self.tokens = sum(states[..., 0].numel() for states in self.outputs)
        self.layers = [index for index, calls in self._calls.items() if len(calls) == len(self.batches) + 1]
        """The blocks that text goes through."""

    def inputs(self, layer: int) -> list[Tensor]:
        """The source's hidden states before a block, for each batch, in bfloat16."""
        assert self._work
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

    def run_briefly(self, layer: int) -> Tensor:
        return self.run(layer, -1, self.brief_inputs[layer])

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
            if self._work and len(calls) <= len(self.batches):
                pending.setdefault(layer, []).append(hidden.bfloat16())
            elif self._work and layer in pending:
                self.brief_inputs[layer] = hidden.clone()
                self._work.save(f"inputs-{layer}", pending.pop(layer))

        def after(layer: int, block: torch.nn.Module, _: Any, output: Any) -> None:
            advance(1 / ((len(self.batches) + 1) * len(reference.blocks)))
            if len(self._calls[layer]) == 1:
                previous[:] = [_hidden(output).clone()]
                self._padding[block] = None if isinstance(output, Tensor) else (None,) * (len(output) - 1)
            if block is reference.blocks[-1]:
                outputs.append(_hidden(output))
                raise _BlocksDone

        def forward(batch: Batch) -> None:
            with suppress(_BlocksDone):
                reference.model(**batch, use_cache=False)

        with ExitStack() as hooks:
            for layer, block in enumerate(reference.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(before, layer), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(after, layer)))
            reference.run([partial(forward, batch) for batch in (*self.batches, self._brief)])
        return outputs[:-1]

    def as_output(self, block: torch.nn.Module, hidden: Tensor) -> Any:
        """What the block would return if it had computed these hidden states."""
        padding = self._padding[block]
        return hidden if padding is None else (hidden, *padding)


def _batched(examples: Examples, reference: Reference) -> tuple[list[Batch], Batch]:
    """The batches on the model's device, and a short one."""
    device = reference.device
    if batches := [
        {key: each[key].to(device) for key in each} for each in examples if isinstance(each, dict)
    ]:
        return batches, {key: value[:1] for key, value in batches[0].items()}
    stacked = any(".experts." in name for name, _ in reference.model.named_parameters())
    ids = torch.tensor(examples, device=device)
    count = max(1, (EXPERT_BATCH_TOKENS if stacked else BATCH_TOKENS) // ids.shape[1])
    # Each batch takes from all over the text, since gradients may be taken on the first few alone.
    parts = -(-len(ids) // count)
    batches = [{"input_ids": ids[part::parts].contiguous()} for part in range(parts)]
    return batches, {"input_ids": ids[:1, :_BRIEF_TOKENS]}


def _narrowed(module: torch.nn.Module) -> AbstractContextManager[Any]:
    return closing(Interceptor(module))


@contextmanager
def while_running(modules: Sequence[torch.nn.Module], context: ModuleContext = _narrowed) -> Iterator[None]:
    """Hold a module's context from its first call until another's. By default its products are narrowed."""
    running = None

    def enter(module: torch.nn.Module, _: Any) -> None:
        nonlocal running
        if module is not running:
            held.close()
            running = module
            held.enter_context(context(module))

    with ExitStack() as hooks, ExitStack() as held:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(enter))
        yield


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
