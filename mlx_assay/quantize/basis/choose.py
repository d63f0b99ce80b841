"""Find the basis in which a model rounds best, and prove in PyTorch that it keeps the model's function."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mlx_assay.devices.torch_operations import spot_checks
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.quantize.basis.learn import Block, Floats, block_changes, rotation, stream_order
from mlx_assay.quantize.basis.links import Links
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.sensitivity import weight_factors
from mlx_assay.reference.model import Reference
from mlx_assay.transforms.basis import Basis, Change

Open = Callable[[Basis], tuple[Reference, Sequence[Target]]]
"""The source in a basis, with its weights as MLX lays them out."""

_PROBE_TOKENS, _TOLERANCE = 24, 1e-3
# The windows that the stream's order is measured on, and those for the blocks' changes.
_STREAM_WINDOWS, _BLOCK_WINDOWS = 6, 8
_STREAM_SHARE = 0.35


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

    def measured(basis: Basis, count: int, share: float) -> Iterator[Block]:
        reference, targets = opened(basis)
        count = min(count, len(windows))
        some = [windows[index * len(windows) // count] for index in range(count)]
        blocks = weight_factors(reference, some, targets, folder, lambda done: advance(share * done))
        while True:
            with spot_checks(reference.device):
                block = next(blocks, None)
            if block is None:
                return
            yield block

    links = _proven(links, opened, floats(()), windows[0][:_PROBE_TOKENS])
    basis, share = rotation(links, floats(())), 1.0
    if links.stream and not basis:
        count, share = len(links.stream["order"].readers) + 1, 1 - _STREAM_SHARE
        basis = stream_order(links, measured((), _STREAM_WINDOWS, _STREAM_SHARE), count)
    if links.norms or links.heads or links.mlps:
        blocks, own = measured(basis, _BLOCK_WINDOWS, share), floats(basis)
        basis = [*basis, *(change for block in blocks for change in block_changes(links, block, own))]
    return basis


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
    streams = [
        {kind: links.stream[kind] for kind in list(links.stream)[: at + 1]} for at in range(len(links.stream))
    ]
    parts = [{"mlps": links.mlps}, {"heads": links.heads}, {"norms": links.norms}]
    for part in (*parts, *({"stream": stream} for stream in streams)):
        if holds(more := replace(kept, **part)):
            kept = more
    return kept


def _logits(reference: Reference, ids: list[int]) -> Tensor:
    batch = torch.tensor([ids], device=reference.device)
    [logits] = reference.run([lambda: reference.model(input_ids=batch, use_cache=False).logits[0]])
    return logits - logits.mean(-1, keepdim=True)
