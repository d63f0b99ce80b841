"""Run the source over the text once, and keep what it takes to run any block again by itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.models.reference.streamed import Reference
from mlx_assay.quantize.calibration.moments import Moments, energy
from mlx_assay.quantize.calibration.taps import Taps
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.workspace import Workspace

# Windows in a batch. Each expert sees only a share of them, and small products are slow.
BATCH, EXPERT_BATCH = 2, 6
_LOGIT_ROWS = 64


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
        self.gradients: list[Tensor] = []
        """At the last block's output, for each batch. Their covariance is the curvature of the KL."""
        self.head_inputs: Moments | None = None
        self.head_rows = torch.zeros((), device=reference.device)
        """The share of the gradient that each row of the head has, not normalized."""
        self.continues: dict[int, bool] = {}
        """Whether a block's input is the output of the block before it."""
        self._work = work
        self._calls: dict[int, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._record(advance)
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

    def _record(self, advance: Callable[[float], None]) -> None:
        reference = self.reference
        head = reference.model.get_output_embeddings()
        if head is None or not reference.blocks:
            raise InputError("Calibration and budgets need a model that predicts text. Use --bits alone.")
        tapped: dict[torch.nn.Module, Taps] = {}
        pending: dict[int, list[Tensor]] = {}
        previous: list[Tensor] = []
        leaves: list[Tensor] = []

        def speed_up(module: torch.nn.Module, *_: Any) -> None:
            if module not in tapped:
                while tapped:
                    tapped.popitem()[1].close()
                tapped[module] = Taps(module)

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

        def after(layer: int, module: torch.nn.Module, _: Any, output: Any) -> Any:
            advance(1 / (len(self.batches) * len(reference.blocks)))
            if len(self._calls[layer]) == 1:
                previous[:] = [_hidden(output).clone()]
            if module is not reference.blocks[-1]:
                return output
            leaves.append(leaf := _hidden(output).detach().requires_grad_())
            return leaf if isinstance(output, Tensor) else (leaf, *output[1:])

        def forward(ids: Tensor) -> Tensor:
            # Passes take turns in one thread, so a block of `with` would end the others' gradients too.
            torch.set_grad_enabled(True)
            logits = reference.model(input_ids=ids, use_cache=False).logits
            return torch.autograd.grad(logits, leaves.pop(0), self._direction(logits.detach()))[0]

        hooks = [head.register_forward_pre_hook(speed_up), head.register_forward_hook(self._watch_head)]
        for layer, block in enumerate(reference.blocks):
            hooks.append(block.register_forward_pre_hook(speed_up))
            hooks.append(block.register_forward_pre_hook(partial(before, layer), with_kwargs=True))
            hooks.append(block.register_forward_hook(partial(after, layer)))
        try:
            self.gradients = reference.run([partial(forward, ids) for ids in self.batches])
        finally:
            for hook in hooks:
                hook.remove()
            for taps in tapped.values():
                taps.close()

    def _direction(self, logits: Tensor) -> Tensor:
        """A random gradient whose covariance at each token is `diag(p) - p pᵀ`.

        Sampling a label gives the same covariance, with far more noise.
        """
        vocabulary = logits.shape[-1]
        signs = self._signs(_LOGIT_ROWS, vocabulary)
        direction = torch.empty(logits.shape, device=logits.device)
        chunks = (part.reshape(-1, vocabulary).split(_LOGIT_ROWS) for part in (logits, direction))
        for some, result in zip(*chunks, strict=True):
            probabilities = some.softmax(-1)
            torch.sqrt(probabilities, out=result).mul_(signs[: len(some)])
            total = result.sum(-1, keepdim=True)
            if not total.isfinite().all():
                raise InputError(
                    "The source predicts NaN or infinity. Download or export the checkpoint again."
                )
            result.addcmul_(probabilities, total, value=-1).mul_(self._signs(len(some), 1))
        return direction

    def _signs(self, *shape: int) -> Tensor:
        return (torch.randint(2, shape, generator=self._generator) * 2.0 - 1).to(self.reference.device)

    def _watch_head(self, _: Any, arguments: tuple[Tensor, ...], logits: Tensor) -> None:
        inputs = arguments[0].detach().flatten(0, -2)

        def note(gradient: Tensor) -> None:
            gradient = gradient.flatten(0, -2)
            self.head_inputs = self.head_inputs or Moments.empty(1, 1, inputs.shape[1], inputs.device)
            self.head_inputs.add(0, inputs * energy(gradient).sqrt()[:, None])
            self.head_rows = self.head_rows + sum(
                some.square().sum(0) for some in gradient.split(_LOGIT_ROWS)
            )

        logits.register_hook(note)


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
