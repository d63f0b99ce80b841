"""A whole calibration: forward for the activations, backward for the gradients, and forward to quantize."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from mlx_assay.quantize.calibration import vocabulary
from mlx_assay.quantize.calibration.moments import TABLE_DAMPING, Moments
from mlx_assay.quantize.calibration.rounding import round_weights
from mlx_assay.quantize.calibration.survey import survey_block
from mlx_assay.quantize.calibration.sweep import quantize_block
from mlx_assay.quantize.calibration.tape import Tape
from mlx_assay.quantize.calibration.target import Target, in_layer, slabs
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.reference.model import Reference

# The share of the time that each pass takes.
_FORWARD, _BACKWARD, _QUANTIZING = 0.12, 0.25, 0.63


@torch.no_grad()
def quantize_model(
    reference: Reference,
    windows: list[list[int]],
    targets: Sequence[Target],
    folder: Path,
    advance: Callable[[float], None],
) -> None:
    """Keep each target that the text reaches in `folder`, going on from whatever a killed run left there."""
    work = Workspace(folder, reference.device)
    # A step is a block of the backward pass, or the tables, or a block of the last pass.
    done, states = work.load("progress") or (0, None)
    count = max(len(reference.blocks), 1)
    shares = [*[_BACKWARD / count] * count, 0, *[_QUANTIZING / count] * count]
    left = _FORWARD + sum(shares[done:])
    tape = Tape(reference, windows, work, lambda share: advance(_FORWARD * share / left))
    layers, states = tape.layers, states or tape.gradients
    for step, layer in enumerate([*reversed(layers), None, *layers]):
        if step < done:
            continue
        if layer is None:
            states = _quantize_tables(tape, in_layer(targets, None), states, work)
        elif step < len(layers):
            effects = survey_block(tape, layer, in_layer(targets, layer), states).outputs
            work.save(f"survey-{layer}", {name: (each.sums, each.counts) for name, each in effects.items()})
        else:
            if not tape.continues[layer]:
                states = [hidden.float() for hidden in tape.inputs(layer)]
            effects = {name: Moments(*parts) for name, parts in work.load(f"survey-{layer}").items()}
            quantize_block(tape, layer, in_layer(targets, layer), effects, states, work.keep)
        work.save("progress", (step + 1, states))
        advance(shares[step] / left)
        if step > len(layers):
            work.discard(f"survey-{layer}")
            work.discard(f"inputs-{layer}")


def _quantize_tables(
    tape: Tape, targets: Sequence[Target], gradients: list[Tensor], work: Workspace
) -> list[Tensor]:
    """Quantize the embedding and the head. The result is the first block's input in the quantized model."""
    stream = [hidden.float() for hidden in tape.inputs(tape.layers[0])]
    for target, columns, _, gain in vocabulary.tables(tape, targets, gradients):
        assert target.width
        feedback = columns.feedback(slice(0, 1), TABLE_DAMPING, target.width.group_size)
        results = []
        for rows in slabs(*target.shape[1:]):
            weights = target.read_rows(rows.start, rows.stop, tape.reference.device)
            results.append(round_weights(weights[None], feedback, None, target.width, target.dtype))
            if gain:
                errors = results[-1].values()[0] - weights
                for ids, hidden in zip(tape.batches, stream, strict=True):
                    here = (rows.start <= ids) & (ids < rows.stop)
                    hidden[here] += gain * errors[ids[here] - rows.start]
        work.keep(target, results)
    return stream
