"""Find the basis in which a model rounds best, and prove in PyTorch that it keeps the model's function."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlx_assay.devices.torch_operations import spot_checks
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.quantize.basis.learn import Block, Floats, block_changes, rotation, stream_order
from mlx_assay.quantize.basis.links import Links
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.sensitivity import planned_loss, weight_factors
from mlx_assay.reference.model import Reference
from mlx_assay.transforms.basis import Basis, Change

Open = Callable[[Basis], tuple[Reference, Sequence[Target]]]
"""The source in a basis, with its weights as MLX lays them out."""

_PROBE_TOKENS, _TOLERANCE = 24, 1e-3
# What a new order and new scales leave of the loss. A rotation must do better.
_REORDERED = 0.9


@torch.no_grad()
def choose_basis(
    opened: Open,
    links: Links,
    floats: Callable[[Basis], Floats],
    windows: list[list[int]],
    folder: Path,
    advance: Callable[[float], None],
) -> list[Change]:
    """`folder` takes the activations meanwhile."""
    links = _proven(links, opened, floats(()), windows[0][:_PROBE_TOKENS])
    turn, losses = rotation(links, floats(())), []
    passes = 1 + bool(links.stream) + bool(turn)

    def measured(basis: Basis) -> Iterator[Block]:
        reference, targets = opened(basis)
        blocks = weight_factors(reference, windows, targets, folder, lambda share: advance(share / passes))
        losses.append(0.0)
        while True:
            with spot_checks(reference.device):
                block = next(blocks, None)
            if block is None:
                return
            losses[-1] += sum(map(planned_loss, block.values())) if turn else 0
            yield block

    def completed(basis: Basis) -> list[Change]:
        own = floats(basis)
        return [*basis, *(change for block in measured(basis) for change in block_changes(links, block, own))]

    if not (links.stream or links.norms or links.heads or links.mlps):
        return []
    order = stream_order(links, measured(())) if links.stream else []
    if turn:
        # Norms of very uneven weights spoil the matrices that they are folded into.
        turned = completed(turn)
        if losses[1] < _REORDERED * losses[0]:
            return turned
    return completed(order)


def _proven(links: Links, opened: Open, floats: Floats, ids: list[int]) -> Links:
    """The links that also hold in the whole model. A block may hand its values to another, say."""
    wanted = _logits(opened(())[0], ids)

    def holds(some: Links) -> bool:
        scales = [mlp.scale for mlp in some.mlps if mlp.scale]
        basis = rotation(some, floats)
        basis += [link.random(stretches=False) for kind, link in some.stream.items() if kind != "mix"]
        basis += [link.random() for link in (*some.norms, *some.heads, *scales)]
        basis += [mlp.order.random() for mlp in some.mlps]
        try:
            found = _logits(opened(basis)[0], ids)
        except InputError:
            logger.debug("PyTorch cannot take the tensors in MLX's layout:", exc_info=True)
            return False
        # A tie between two experts may move a few tokens.
        return bool(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < _TOLERANCE)

    if holds(links):
        return links
    kept = Links()
    parts: list[dict[str, Any]] = [{"mlps": links.mlps}, {"heads": links.heads}, {"norms": links.norms}]
    stream = list(links.stream.items())
    parts += [{"stream": dict(stream[: count + 1])} for count in range(len(stream))]
    for part in parts:
        if holds(more := replace(kept, **part)):
            kept = more
    return kept


def _logits(reference: Reference, ids: list[int]) -> Tensor:
    batch = torch.tensor([ids], device=reference.device)
    [logits] = reference.run([lambda: reference.model(input_ids=batch, use_cache=False).logits[0]])
    return logits - logits.mean(-1, keepdim=True)
