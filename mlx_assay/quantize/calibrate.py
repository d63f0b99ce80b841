"""`--method calibrated`: quantize a whole model against text, with one block in memory at a time.

1. A forward pass records each block's inputs (`calibration/replay.py`).
2. A backward pass estimates each weight's Fisher factor (`fisher.py`).
3. A second forward pass quantizes the embedding and the head, and then each block in turn (`asymmetric.py`).

An effort that takes no gradients quantizes during the first pass, and stops there (`one_pass.py`).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from mlx_assay.devices.torch_operations import spot_checks
from mlx_assay.quantize.admm import Spectrum, refine
from mlx_assay.quantize.asymmetric import quantize_block
from mlx_assay.quantize.calibration.effort import NORMAL, Effort
from mlx_assay.quantize.calibration.replay import Examples, Replay
from mlx_assay.quantize.calibration.target import Rounded, Target, in_layer, slabs
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.quantize.fisher import EmbeddingFactors, Ends, HeadFisher, block_factors
from mlx_assay.quantize.gptq import round_weights
from mlx_assay.quantize.hessian import TABLE_DAMPING, Hessian
from mlx_assay.quantize.one_pass import quantized_afterwards
from mlx_assay.reference.model import Reference

# The share of the time that each pass takes.
_FORWARD, _BACKWARD, _QUANTIZING = 0.2, 0.2, 0.6
# This many steps of ADMM make the last pass twice as long.
_DOUBLING_STEPS = 30
# With one pass, the share that the blocks take. The tables take the rest.
_BLOCKS = 0.9

# GPTQ makes very many small calls, and watching slows each. So on a GPU one block in this many is checked.
_CHECKED_BLOCKS = 8


@torch.no_grad()
def quantize_model(
    reference: Reference,
    examples: Examples,
    targets: Sequence[Target],
    folder: Path,
    advance: Callable[[float], None],
    effort: Effort = NORMAL,
    ends_of: Callable[[Replay, int], Ends] = HeadFisher,
) -> None:
    """Keep each target that the examples reach in `folder`, going on from whatever a killed run left there.

    `ends_of` gets the number of batches to take gradients on.
    """
    work, checked = Workspace(folder, reference.device), spot_checks(reference.device)
    work.claim()
    if not effort.backward_share:
        _quantize_in_one_pass(reference, examples, targets, work, advance, effort, ends_of)
        return
    # A step is a block of the backward pass, or the tables, or a block of the last pass.
    done, states = work.load("position") or (0, None)
    count = max(len(reference.blocks), 1)
    quantizing = _QUANTIZING * (1 + effort.block_steps / _DOUBLING_STEPS)
    shares = [*[_BACKWARD / count] * count, 0, *[quantizing / count] * count]
    left = _FORWARD + sum(shares[done:])
    with checked:
        replay = Replay(reference, examples, work, lambda share: advance(_FORWARD * share / left))
        ends = ends_of(replay, math.ceil(effort.backward_share * len(replay.batches)))
    layers, states = replay.layers, states or ends.gradients
    for step, layer in enumerate([*reversed(layers), None, *layers]):
        if step < done:
            continue
        if layer is None:
            with checked:
                states = _quantize_tables(replay, ends, in_layer(targets, None), states, effort, work)
        elif step < len(layers):
            with checked:
                fisher = block_factors(replay, layer, in_layer(targets, layer), states).outputs
            work.save(f"fisher-{layer}", {name: (each.sums, each.counts) for name, each in fisher.items()})
        else:
            if not replay.continues[layer]:
                states = [hidden.float() for hidden in replay.inputs(layer)]
            fisher = {name: Hessian(*parts) for name, parts in work.load(f"fisher-{layer}").items()}
            with checked if layer in (*layers[::_CHECKED_BLOCKS], layers[-1]) else nullcontext():
                quantize_block(replay, layer, in_layer(targets, layer), fisher, states, effort, work.keep)
        work.save("position", (step + 1, states))
        advance(shares[step] / left)
        if step > len(layers):
            work.discard(f"fisher-{layer}")
            work.discard(f"inputs-{layer}")


def _quantize_in_one_pass(
    reference: Reference,
    examples: Examples,
    targets: Sequence[Target],
    work: Workspace,
    advance: Callable[[float], None],
    effort: Effort,
    ends_of: Callable[[Replay, int], Ends],
) -> None:
    done, checked = work.load("position") or set(), spot_checks(reference.device)

    @contextmanager
    def quantizing(block: torch.nn.Module) -> Iterator[None]:
        layer = reference.blocks.index(block)
        is_checked = layer % _CHECKED_BLOCKS == 0 or block is reference.blocks[-1]
        left = [] if layer in done else in_layer(targets, layer)
        with checked if is_checked else nullcontext(), quantized_afterwards(block, left, effort, work.keep):
            yield
        done.add(layer)
        work.save("position", done)

    replay = Replay(reference, examples, None, lambda share: advance(_BLOCKS * share), quantizing)
    with checked:
        _quantize_tables(replay, ends_of(replay, 0), in_layer(targets, None), [], effort, work)
    advance(1 - _BLOCKS)


def _quantize_tables(
    replay: Replay,
    ends: Ends,
    targets: Sequence[Target],
    gradients: list[Tensor],
    effort: Effort,
    work: Workspace,
) -> list[Tensor]:
    """Quantize the embedding and the head. The result is the first block's input in the quantized model."""
    stream = [hidden.float() for hidden in replay.inputs(replay.layers[0])] if gradients else []
    for table in ends.tables(targets, gradients):
        results = []
        for rows, weights, rounded in _rounded_slabs(table, effort):
            results.append(rounded)
            if table.gain:
                errors = rounded.values()[0] - weights
                for batch, hidden in zip(replay.batches, stream, strict=True):
                    ids = batch["input_ids"]
                    here = (rows.start <= ids) & (ids < rows.stop)
                    hidden[here] += table.gain * errors[ids[here] - rows.start]
        work.keep(table.target, results)
    return stream


def _rounded_slabs(table: EmbeddingFactors, effort: Effort) -> Iterator[tuple[slice, Tensor, Rounded]]:
    """Each run of a table's rows, with its weights and their codes."""
    target, width, dtype = table.target, table.target.width, table.target.dtype
    assert width
    cholesky = table.columns.cholesky(slice(0, 1), TABLE_DAMPING, width.group_size)
    dearest = table.rows.cpu().topk(int(effort.table_share * len(table.rows))).indices.sort().values
    spectrum = Spectrum.of(cholesky) if len(dearest) else None
    for rows in slabs(*target.shape[1:]):
        weights = target.read_rows(rows.start, rows.stop, cholesky.costs.device)
        rounded = round_weights(weights[None], cholesky, None, width, dtype, effort)
        chosen = (dearest[(rows.start <= dearest) & (dearest < rows.stop)] - rows.start).to(weights.device)
        if spectrum and len(chosen):
            start = Rounded(*(part[:, chosen] for part in rounded))
            refined = refine(weights[None, chosen], start, spectrum, None, width, dtype, effort.table_steps)
            for part, better in zip(rounded, refined, strict=True):
                part[:, chosen] = better
        yield rows, weights, rounded
