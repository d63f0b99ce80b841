"""Start the backward pass: from the last block's outputs to the logits, and back with a random gradient."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.moments import Moments, energy
from mlx_assay.reference.model import Reference

# A batch's logits would outweigh a block, so the head takes this many tokens at a time.
_HEAD_TOKENS = 256
_LOGIT_ROWS = 64
# Passes take turns in one thread, and each has its own.
_last_hidden: ContextVar[Tensor] = ContextVar("last_hidden")


class HeadPass:
    """The model's own code runs after the blocks, so its final norm, scale and soft cap need not be known."""

    def __init__(self, reference: Reference, module: torch.nn.Module) -> None:
        self.inputs: Moments | None = None
        """Of the head, each weighted by the squared length of its gradient."""
        self.rows = torch.zeros((), device=reference.device)
        """The share of the gradient that each row of the head has, not normalized."""
        self._reference, self._module = reference, module
        self._generator = torch.Generator().manual_seed(0)

    def gradients(
        self, batches: Sequence[Tensor], hidden: list[Tensor], as_output: Callable[[Any, Tensor], Any]
    ) -> list[Tensor]:
        """Overwrite the last block's outputs with gradients whose covariance is the curvature of the KL.

        `as_output(block, hidden)` is what that block would return with these hidden states.
        """
        passes = []
        for ids, states in zip(batches, hidden, strict=True):
            axis = next(
                axis for axis in range(1, states.ndim) if states.shape[axis - 1 : axis + 1] == ids.shape
            )
            step = max(1, _HEAD_TOKENS // len(ids))
            runs = zip(ids.split(step, 1), states.split(step, axis), strict=True)
            passes += [partial(self._there_and_back, *run) for run in runs]
        with (
            self._module.register_forward_hook(self._watch),
            self._reference.without_blocks(lambda block: as_output(block, _last_hidden.get().clone())),
        ):
            self._reference.run(passes)
        return hidden

    def _there_and_back(self, ids: Tensor, states: Tensor) -> None:
        _last_hidden.set(leaf := states.clone().requires_grad_())
        # A block of `with` would end the other passes' gradients too.
        torch.set_grad_enabled(True)
        logits = self._reference.model(input_ids=ids, use_cache=False).logits
        states.copy_(torch.autograd.grad(logits, leaf, self._direction(logits.detach()))[0])

    def _direction(self, logits: Tensor) -> Tensor:
        """A random gradient whose covariance at each token is `diag(p) - p pᵀ`.

        Sampling a label gives the same covariance, with far more noise.
        """
        vocabulary = logits.shape[-1]
        signs = self._signs(vocabulary)
        direction = torch.empty(logits.shape, device=logits.device)
        chunks = (part.reshape(-1, vocabulary).split(_LOGIT_ROWS) for part in (logits, direction))
        for some, result in zip(*chunks, strict=True):
            probabilities = some.softmax(-1)
            # Each token takes the signs from another place, which costs far less than drawing its own.
            starts = torch.randint(vocabulary, (len(some),), generator=self._generator).to(some.device)
            torch.index_select(signs.unfold(0, vocabulary, 1), 0, starts, out=result)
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

    def _watch(self, _: Any, arguments: tuple[Tensor, ...], logits: Tensor) -> None:
        inputs = arguments[0].detach().flatten(0, -2)

        def note(gradient: Tensor) -> None:
            gradient = gradient.flatten(0, -2)
            self.inputs = self.inputs or Moments.empty(1, 1, inputs.shape[1], inputs.device)
            self.inputs.add(0, inputs * energy(gradient).sqrt()[:, None])
            self.rows = self.rows + sum(some.square().sum(0) for some in gradient.split(_LOGIT_ROWS))

        logits.register_hook(note)
