"""Estimate each weight's Fisher matrix by backpropagating sampled gradients.

For a small change of the weights, the KL from the source is half of the Fisher matrix's quadratic form.
As in K-FAC (Martens and Grosse, arXiv 1503.05671), a layer's matrix is approximated by two Kronecker factors:
H from its inputs, and G from the gradients at its outputs.

The file follows the backward pass: the head, then each block, then the embedding.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.matmuls import Group, Matmul, exact_product, narrowed, slope, squared_norm
from mlx_assay.quantize.calibration.replay import Replay, narrowed_products
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.hessian import Hessian

# A batch's logits would outweigh a block, so the head takes this many tokens at a time.
_HEAD_TOKENS = 256
_LOGIT_ROWS = 64
# Passes take turns in one thread, and each has its own.
_last_hidden: ContextVar[Tensor] = ContextVar("last_hidden")

_COMPARED_ROWS = 256


class HeadFisher:
    """Sample a gradient at the logits, and backpropagate it to the last block's output.

    The model's own code runs after the blocks, so its final norm, scale and soft cap need not be known.
    """

    def __init__(self, replay: Replay) -> None:
        self.inputs: Hessian | None = None
        """The Hessian of the head's inputs. Each token is weighted by the squared norm of its gradient."""
        self.rows = torch.zeros((), device=replay.reference.device)
        """`[vocabulary]`: the diagonal of the Fisher matrix of the logits, not normalized."""
        self._reference = replay.reference
        self._generator = torch.Generator().manual_seed(0)
        with narrowed_products([replay.head]):
            self.gradients = self._backpropagate(replay)
        """At the last block's output, for each batch. They overwrite `replay.outputs`, to save memory."""

    def _backpropagate(self, replay: Replay) -> list[Tensor]:
        passes = []
        for ids, states in zip(replay.batches, replay.outputs, strict=True):
            axis = next(
                axis for axis in range(1, states.ndim) if states.shape[axis - 1 : axis + 1] == ids.shape
            )
            step = max(1, _HEAD_TOKENS // len(ids))
            runs = zip(ids.split(step, 1), states.split(step, axis), strict=True)
            passes += [partial(self._forward_backward, *run) for run in runs]
        with (
            replay.head.register_forward_hook(self._accumulate),
            self._reference.without_blocks(lambda block: replay.as_output(block, _last_hidden.get().clone())),
        ):
            self._reference.run(passes)
        return replay.outputs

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

    def _accumulate(self, _: Any, arguments: tuple[Tensor, ...], logits: Tensor) -> None:
        inputs = arguments[0].detach().flatten(0, -2)

        def note(gradient: Tensor) -> None:
            gradient = gradient.flatten(0, -2)
            self.inputs = self.inputs or Hessian.empty(1, 1, inputs.shape[1], inputs.device)
            self.inputs.add(0, inputs * squared_norm(gradient).sqrt()[:, None])
            self.rows = self.rows + sum(some.square().sum(0) for some in gradient.split(_LOGIT_ROWS))

        logits.register_hook(note)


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
    device = replay.reference.device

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
        if outputs.requires_grad and matmul.rows.keys() & shapes:
            outputs.register_hook(partial(note, matmul, inputs.detach()))
        return outputs

    with replay.intercepted(layer, targets) as interceptor, torch.enable_grad():
        interceptor.handler = watch
        for batch, stored in enumerate(replay.inputs(layer)):
            hidden = stored.float().requires_grad_()
            outputs = replay.run(layer, batch, hidden)
            [gradients[batch]] = torch.autograd.grad(outputs, hidden, gradients[batch])
    return factors


class EmbeddingFactors(NamedTuple):
    """A matrix with a row for each token. An error `e` in row `i` costs about `rows[i] · eᵀ columns e`."""

    target: Target
    columns: Hessian
    rows: Tensor
    gain: float
    """What the model multiplies a row by before its first block. Zero for a head that is no embedding."""


def embedding_factors(
    replay: Replay, logits: HeadFisher, targets: Sequence[Target], gradients: list[Tensor]
) -> Iterator[EmbeddingFactors]:
    """Factors of the embedding and the head, summed if tied. `gradients` are at the first block's input."""
    reference, model = replay.reference, replay.reference.model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for target in targets:
        if not target.width:
            continue
        _, count, size = target.shape
        is_head, is_embedding = (_holds(replay, module, target) for module in (head, embedding))
        columns = Hessian.empty(1, 1, size, reference.device)
        rows = torch.zeros(count, device=reference.device)
        gain = 0.0
        if is_embedding and gradients[0].shape == (*replay.batches[0].shape, size):
            with reference.loaded(embedding):
                gain = slope(embedding.weight[replay.batches[0]], replay.inputs(replay.layers[0])[0].float())
            for ids, gradient in zip(replay.batches, gradients, strict=True):
                scaled = gain * gradient.flatten(0, 1)
                columns.add(0, scaled)
                rows += torch.bincount(ids.flatten().cpu(), squared_norm(scaled).cpu(), count).to(rows)
        if is_head and logits.inputs:
            columns.sums += logits.inputs.sums
            columns.counts = logits.inputs.counts
            rows += logits.rows * (logits.inputs.sums[0, 0].trace() / logits.rows.sum())
        if rows.any():
            yield EmbeddingFactors(target, columns, rows / rows.sum(), gain)


def _holds(replay: Replay, module: torch.nn.Module, target: Target) -> bool:
    if getattr(module, "weight", torch.empty(0)).shape != target.weight.shape:
        return False
    count = min(_COMPARED_ROWS, target.shape[1])
    with replay.reference.loaded(module):
        return torch.equal(module.weight[:count], target.read_rows(0, count, replay.reference.device))
