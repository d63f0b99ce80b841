"""The `Ends` of blocks that no head of their own follows: gradients come from the task's loss."""

import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.matmuls import squared_norm
from mlx_assay.quantize.calibration.replay import Batch, Replay
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.fisher import EmbeddingFactors
from mlx_assay.quantize.hessian import Hessian

_TABLES = ("word_embeddings.weight", "tok_embeddings.weight", "embed_tokens.weight")
# Passes take turns in one thread, and each has its own.
_last_hidden: ContextVar[Tensor] = ContextVar("last_hidden")


class _FirstInput(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class OutputFisher:
    """For an embedding model, a reranker and Whisper's encoder. What follows the blocks is run."""

    def __init__(self, replay: Replay, batches: int) -> None:
        """Gradients are taken on the first `batches`."""
        self._replay, self._reference = replay, replay.reference
        self._generator = torch.Generator().manual_seed(0)
        self._items, self._scores = 0, list[Tensor]()
        del replay.outputs[batches:]
        passes = [
            partial(self._gradient, *pair) for pair in zip(replay.batches, replay.outputs, strict=False)
        ]
        with self._reference.without_blocks(
            lambda block: replay.as_output(block, _last_hidden.get().clone())
        ):
            # One at a time, since each keeps the weights of whatever follows the blocks.
            self.gradients = [self._reference.run([each])[0] for each in passes]
        # A sum over the gradients is then that of a mean loss for each token, as with text.
        tokens = sum(gradient[..., 0].numel() for gradient in self.gradients)
        spread = float(torch.cat(self._scores).var(correction=0)) / 2 if self._scores else 1
        for gradient in self.gradients:
            gradient *= math.sqrt(tokens / self._items / max(spread, 1e-12))

    def _gradient(self, batch: Batch, states: Tensor) -> Tensor:
        _last_hidden.set(leaf := states.clone().requires_grad_())
        torch.set_grad_enabled(True)
        outputs = self._reference.model(**batch)
        [gradient] = torch.autograd.grad(self._sampled(outputs), leaf)
        if not gradient.isfinite().all():
            raise InputError("The source gives NaN or infinity. Download or export the checkpoint again.")
        return gradient

    def _sampled(self, outputs: Any) -> Tensor:
        """A random function of the outputs, whose gradient has the loss's Hessian as its covariance."""
        [(name, values)] = outputs.items()
        signs = (torch.randint(2, values.shape, generator=self._generator) * 2.0 - 1).to(values.device)
        self._items += len(values) if name != "logits" else values[..., 0].numel()
        if name == "scores":
            self._scores.append(values.detach())
            return (signs * values).sum()
        if name == "embeddings":
            return (signs * torch.nn.functional.normalize(values, dim=-1)).sum()
        return (signs * values.detach().softmax(-1).sqrt() * values.log_softmax(-1)).sum()

    def tables(self, targets: Sequence[Target], gradients: list[Tensor]) -> Iterator[EmbeddingFactors]:
        """The table of tokens. A norm may follow it, so its errors are not added to the blocks' inputs."""
        reference, device = self._reference, self._reference.device
        table = reference.model.get_input_embeddings()
        for target in targets:
            if not (target.width and target.name.endswith(_TABLES)):
                continue
            _, count, size = target.shape
            columns, rows = Hessian.empty(1, 1, size, device), torch.zeros(count, device=device)
            for batch, gradient in zip(self._replay.batches, gradients, strict=False):
                at_table = self._at_table(table, batch, gradient).flatten(0, 1)
                columns.add(0, at_table)
                ids = batch["input_ids"].flatten().cpu()
                rows += torch.bincount(ids, squared_norm(at_table).cpu(), count).to(rows)
            if not gradients:
                columns.add(0, torch.eye(size, device=device))
                rows += 1
            yield EmbeddingFactors(target, columns, rows / rows.sum(), 0.0)

    def _at_table(self, table: torch.nn.Module, batch: Batch, gradient: Tensor) -> Tensor:
        """The gradient at the table's rows, from that at the first block's input."""
        leaves: list[Tensor] = []

        def as_leaf(module: Any, arguments: tuple[Tensor, ...], _: Tensor) -> Tensor:
            # Gemma's table scales its own rows.
            leaves.append(module.weight[arguments[0]].requires_grad_())
            return leaves[0] * getattr(module, "embed_scale", 1)

        def stop(_: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
            raise _FirstInput(arguments[0] if arguments else keywords["hidden_states"])

        first = self._reference.blocks[0]
        with (
            table.register_forward_hook(as_leaf),
            first.register_forward_pre_hook(stop, with_kwargs=True, prepend=True),
            torch.enable_grad(),
        ):
            try:
                self._reference.model(**batch)
            except _FirstInput as reached:
                return torch.autograd.grad(reached.hidden, leaves, gradient)[0]
        raise AssertionError("the model ran without its first block")
