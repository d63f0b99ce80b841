"""The embedding and the head, which may be one matrix."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlx_assay.quantize.calibration.moments import Moments, energy
from mlx_assay.quantize.calibration.tape import Tape
from mlx_assay.quantize.calibration.target import Target

_COMPARED_ROWS = 256


class Table(NamedTuple):
    """A matrix with a row for each token. An error `e` in row `i` costs about `rows[i] · eᵀ columns e`."""

    target: Target
    columns: Moments
    rows: Tensor
    gain: float
    """What the model multiplies a row by before its first block. Zero for a head that is no embedding."""


def tables(tape: Tape, targets: Sequence[Target], gradients: list[Tensor]) -> Iterator[Table]:
    """`gradients` are those at the first block's input."""
    reference, model = tape.reference, tape.reference.model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for target in targets:
        if not target.width:
            continue
        _, count, size = target.shape
        is_head, is_embedding = (_holds(tape, module, target) for module in (head, embedding))
        columns = Moments.empty(1, 1, size, reference.device)
        rows = torch.zeros(count, device=reference.device)
        gain = 0.0
        if is_embedding and gradients[0].shape == (*tape.batches[0].shape, size):
            with reference.loaded(embedding):
                gain = slope(embedding.weight[tape.batches[0]], tape.inputs(tape.layers[0])[0].float())
            for ids, gradient in zip(tape.batches, gradients, strict=True):
                scaled = gain * gradient.flatten(0, 1)
                columns.add(0, scaled)
                rows += torch.bincount(ids.flatten().cpu(), energy(scaled).cpu(), count).to(rows)
        if is_head and tape.head.inputs:
            columns.sums += tape.head.inputs.sums
            columns.counts = tape.head.inputs.counts
            rows += tape.head.rows * (tape.head.inputs.sums[0, 0].trace() / tape.head.rows.sum())
        if rows.any():
            yield Table(target, columns, rows / rows.sum(), gain)


def slope(cause: Tensor, effect: Tensor) -> float:
    """The multiple of `cause` that is nearest to `effect`."""
    return float((cause * effect).sum() / energy(cause.flatten()))


def _holds(tape: Tape, module: torch.nn.Module, target: Target) -> bool:
    if getattr(module, "weight", torch.empty(0)).shape != target.weight.shape:
        return False
    count = min(_COMPARED_ROWS, target.shape[1])
    with tape.reference.loaded(module):
        return torch.equal(module.weight[:count], target.read_rows(0, count, tape.reference.device))
