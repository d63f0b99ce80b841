"""Estimate each weight's Fisher matrix by backpropagating sampled gradients.

For a small change of the weights, the KL from the source is half of the Fisher matrix's quadratic form.
As in K-FAC (Martens and Grosse, arXiv 1503.05671), a layer's matrix is approximated by two Kronecker factors:
H from its inputs, and G from the gradients at its outputs.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.matmuls import Group, Matmul, exact_product, narrowed, slope, squared_norm
from mlx_assay.quantize.calibration.replay import Replay, while_running
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.hessian import Hessian

# A batch's logits would outweigh a block, so the head takes about this many at a time.
_HEAD_LOGITS, _FEW_TOKENS, _MANY_TOKENS = 6 << 20, 128, 1024
_LOGIT_ROWS = 8
# Passes take turns in one thread, and each has its own.
_last_hidden: ContextVar[Tensor] = ContextVar("last_hidden")

_COMPARED_ROWS = 256
# As a share of the median entry on the diagonal of the head's Hessian.
_UNSEEN = 0.1


class EmbeddingFactors(NamedTuple):
    """A matrix with a row for each token. An error `e` in row `i` costs about `rows[i] · eᵀ columns e`."""

    target: Target
    columns: Hessian
    rows: Tensor
    gain: float
    """What the model multiplies a row by before its first block. Zero for a head that is no embedding."""


class Ends(Protocol):
    """What lies before and after the blocks. It is all that calibration knows of a model's task."""

    gradients: list[Tensor]
    """Sampled at the last block's output, for the first batches. Their covariance is the loss's Hessian."""

    def tables(self, targets: Sequence[Target], gradients: list[Tensor]) -> Iterator[EmbeddingFactors]:
        """The factors of the weights outside the blocks. `gradients` are at the first block's input."""


class _InputsSeen(Exception):
    """The head need not multiply."""


class HeadFisher:
    """The `Ends` of a model that predicts text: gradients come from the KL of its logits.

    The model's own code runs after the blocks, so its final norm, scale and soft cap need not be known.
    """

    def __init__(self, replay: Replay, batches: int) -> None:
        """Gradients are taken on the first `batches`."""
        self._replay, self._reference = replay, replay.reference
        self._head = self._reference.model.get_output_embeddings()
        if self._head is None:
            raise InputError("Calibration and budgets need a model that predicts text. Use --bits alone.")
        vocabulary, size = self._head.weight.shape
        self._inputs = Hessian.empty(1, 1, size, self._reference.device)
        """The Hessian of the head's inputs, over all the batches."""
        self._rows = torch.zeros(vocabulary, device=self._reference.device)
        """The diagonal of the Fisher matrix of the logits, not normalized."""
        self._generator = torch.Generator().manual_seed(0)
        with while_running([self._head]):
            self._backpropagate(batches, min(max(_HEAD_LOGITS // vocabulary, _FEW_TOKENS), _MANY_TOKENS))
        # They overwrite the replay's outputs, to save memory.
        del replay.outputs[batches:]
        self.gradients = replay.outputs

    def _backpropagate(self, batches: int, tokens: int) -> None:
        replay, passes = self._replay, []
        for number, (batch, states) in enumerate(zip(replay.batches, replay.outputs, strict=True)):
            ids = batch["input_ids"]
            axis = next(
                axis for axis in range(1, states.ndim) if states.shape[axis - 1 : axis + 1] == ids.shape
            )
            step = max(1, tokens // len(ids)) if number < batches else ids.shape[1]
            runs = zip(ids.split(step, 1), states.split(step, axis), strict=True)
            passes += [
                partial(self._forward_backward if number < batches else self._forward, *run) for run in runs
            ]
        with (
            self._head.register_forward_pre_hook(self._note_inputs),
            self._head.register_forward_hook(self._note_gradients),
            self._reference.without_blocks(lambda block: replay.as_output(block, _last_hidden.get().clone())),
        ):
            self._reference.run(passes)

    def _forward(self, ids: Tensor, states: Tensor) -> None:
        _last_hidden.set(states)
        with suppress(_InputsSeen):
            self._reference.model(input_ids=ids, use_cache=False)

    def _forward_backward(self, ids: Tensor, states: Tensor) -> None:
        _last_hidden.set(leaf := states.clone().requires_grad_())
        # A block of `with` would end the other passes' gradients too.
        torch.set_grad_enabled(True)
        logits = self._reference.model(input_ids=ids, use_cache=False).logits
        states.copy_(torch.autograd.grad(logits, leaf, self._sample_gradient(logits.detach()))[0])

    def _sample_gradient(self, logits: Tensor) -> Tensor:
        """A random gradient whose covariance at each token is the Fisher matrix, `diag(p) - p pᵀ`.

        Sampling a label gives the same covariance, with far more noise.
        """
        vocabulary = logits.shape[-1]
        signs = self._signs(vocabulary)
        direction = torch.empty(logits.shape, device=logits.device)
        chunks = (part.reshape(-1, vocabulary).split(_LOGIT_ROWS) for part in (logits, direction))
        for some, result in zip(*chunks, strict=True):
            probabilities = some.softmax(-1)
            # Each token takes the signs from another place, which costs far less than drawing its own.
            starts = torch.randint(vocabulary, (len(some),), generator=self._generator).tolist()
            # Not through `unfold`: MPS would copy that view, of vocabulary × vocabulary elements.
            for row, start in zip(result, starts, strict=True):
                row.copy_(signs[start : start + vocabulary])
            result.mul_(probabilities.sqrt())
            total = result.sum(-1, keepdim=True)
            if not total.isfinite().all():
                raise InputError(
                    "The source predicts NaN or infinity. Download or export the checkpoint again."
                )
            result.addcmul_(probabilities, total, value=-1)
        return direction

    def _signs(self, vocabulary: int) -> Tensor:
        signs = torch.randint(2, (2 * vocabulary,), generator=self._generator) * 2.0 - 1
        return signs.to(self._reference.device)

    def _note_inputs(self, _: Any, arguments: tuple[Tensor, ...]) -> None:
        self._inputs.add(0, arguments[0].detach().flatten(0, -2))
        if not _last_hidden.get().requires_grad:
            raise _InputsSeen

    def _note_gradients(self, _: Any, __: Any, logits: Tensor) -> None:
        def note(gradient: Tensor) -> None:
            for some in gradient.flatten(0, -2).split(_LOGIT_ROWS):
                self._rows += some.square().sum(0)

        logits.register_hook(note)

    def tables(self, targets: Sequence[Target], gradients: list[Tensor]) -> Iterator[EmbeddingFactors]:
        """Factors of the embedding and the head, summed if tied, and scaled as sums over the gradients."""
        replay, reference = self._replay, self._reference
        embedding = reference.model.get_input_embeddings()
        windows = [batch["input_ids"] for batch in replay.batches]
        for target in (target for target in targets if target.width):
            _, count, size = target.shape
            columns = Hessian.empty(1, 1, size, reference.device)
            rows = torch.zeros(count, device=reference.device)
            gain = 0.0
            is_head, is_embedding = (self._holds(module, target) for module in (self._head, embedding))
            if not gradients:
                # Nothing shows what an error costs at the first block, so every direction counts a little.
                mean = self._inputs.sums[0, 0] * is_head
                columns.sums += mean + torch.eye(size, device=mean.device) * (
                    _UNSEEN * mean.diagonal().median() or 1
                )
                columns.counts = self._inputs.counts
                if is_head or is_embedding:
                    yield EmbeddingFactors(target, columns, rows + 1 / count, gain)
                continue
            if is_embedding and gradients[0].shape == (*windows[0].shape, size):
                with reference.loaded(embedding):
                    gain = slope(embedding.weight[windows[0]], replay.inputs(replay.layers[0])[0].float())
                for ids, gradient in zip(windows, gradients, strict=False):
                    scaled = gain * gradient.flatten(0, 1)
                    columns.add(0, scaled)
                    rows += torch.bincount(ids.flatten().cpu(), squared_norm(scaled).cpu(), count).to(rows)
            if is_head:
                mean = self._inputs.sums / float(self._inputs.counts[0])
                columns.sums += mean * self._rows.sum()
                columns.counts = self._inputs.counts
                rows += self._rows * mean[0, 0].trace()
            if rows.any():
                yield EmbeddingFactors(target, columns, rows / rows.sum(), gain)

    def _holds(self, module: torch.nn.Module, target: Target) -> bool:
        if getattr(module, "weight", torch.empty(0)).shape != target.weight.shape:
            return False
        count = min(_COMPARED_ROWS, target.shape[1])
        with self._reference.loaded(module):
            return torch.equal(module.weight[:count], target.read_rows(0, count, self._reference.device))


class KroneckerFactors(NamedTuple):
    """The two factors of the Fisher matrix of each weight in one block."""

    outputs: dict[str, Hessian]
    """G, by target. Gradients are normalized first, or a few tokens would outweigh all the others."""
    inputs: dict[Group, Hessian]
    """H of the source's inputs. Each token is weighted by the squared norm of its gradient."""


def block_factors(
    replay: Replay,
    layer: int,
    targets: Sequence[Target],
    gradients: list[Tensor],
    *,
    with_inputs: bool = False,
) -> KroneckerFactors:
    """Backpropagate through one block. `gradients` at its output are replaced by those at its input."""
    factors = KroneckerFactors({}, {})
    shapes = {target.name: target.shape for target in targets if target.width}
    device, others = replay.reference.device, list[Tensor]()

    def note(matmul: Matmul, inputs: Tensor, gradient: Tensor) -> None:
        inputs, gradient = inputs.flatten(0, -2), gradient.flatten(0, -2)
        lengths = squared_norm(gradient).sqrt()[:, None]
        directions = narrowed(gradient / lengths)
        for name in matmul.rows.keys() & shapes:
            experts, rows, columns = shapes[name]
            if name not in factors.outputs:
                factors.outputs[name] = Hessian.for_outputs(experts, rows, device)
            factors.outputs[name].add(matmul.expert, directions[:, matmul.rows[name]])
        if with_inputs:
            if matmul.group not in factors.inputs:
                factors.inputs[matmul.group] = Hessian.empty(experts, 1, columns, device)
            factors.inputs[matmul.group].add(matmul.expert, narrowed(inputs * lengths))

    def watch(matmul: Matmul, inputs: Tensor) -> Tensor:
        outputs = exact_product(matmul, inputs)
        if matmul.rows.keys() & shapes:
            # Cross-attention's keys and values do not come from the block's input.
            if not outputs.requires_grad:
                others.append(outputs.requires_grad_())
            outputs.register_hook(partial(note, matmul, inputs.detach()))
        return outputs

    with replay.intercepted(layer, targets) as interceptor, torch.enable_grad():
        interceptor.handler = watch
        for batch, stored in enumerate(replay.inputs(layer)[: len(gradients)]):
            hidden = stored.float().requires_grad_()
            outputs = replay.run(layer, batch, hidden)
            wanted = [hidden, *others]
            gradients[batch] = torch.autograd.grad(outputs, wanted, gradients[batch], allow_unused=True)[0]
            others.clear()
    return factors
