"""Choose the change for each link, from what the text shows of the weights that it joins."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.quantize.basis.links import Channels, Links, Mlp, folded
from mlx_assay.quantize.basis.ranges import column_scales, grouping, head_mixing
from mlx_assay.quantize.calibration.target import slabs
from mlx_assay.quantize.hessian import INPUT_DAMPING, OUTPUT_DAMPING
from mlx_assay.quantize.sensitivity import Factors, priority_sample
from mlx_assay.quantize.width import Width
from mlx_assay.transforms.basis import Change, steps_by_tensor, through

# The rows that stand for the readers of one link, and for those of the whole stream.
_ROWS, _STREAM_ROWS = 2048, 8192
_SWEEPS = 12
_UNSEEN = 0.1
# A runtime rounds the mixed values to 16 bits, and the inverse stretches that error.
_LARGEST_STRETCH = 32

Block = Mapping[str, Factors]


class Floats(NamedTuple):
    """The tensors that are not rounded to codes, and the dtype that each is stored in."""

    weights: Mapping[str, LazyTensor]
    dtypes: Mapping[str, np.dtype]


def rotation(links: Links, floats: Floats) -> list[Change]:
    """QuaRot's random rotation of the stream (arXiv 2404.00456), if the model allows one."""
    if not (turn := links.stream.get("mix")):
        return []
    folds = [folded(norm, floats.weights[norm.sides[0].tensor].read()) for norm in links.norms]
    if not all(np.isfinite(fold.values).all() for fold in folds):
        return []
    return [*folds, turn.random(stretches=False)]


def stream_order(links: Links, blocks: Iterable[Block]) -> list[Change]:
    """The order and signs that suit the weights that read the stream, by their share of the loss."""
    order, signs = links.stream["order"], links.stream.get("scale")
    readers = {side.tensor for side in order.sides if side.axis == -1}
    samples, costs, sizes = [], [], []
    for name, factors in (item for block in blocks for item in block.items()):
        if name in readers:
            is_table, columns = factors.outputs is None, _floored(factors.fed_back.columns).mean(0)
            rows = _sample(factors, _ROWS if is_table else max(1, 4 * _STREAM_ROWS // len(readers)))
            # A norm's scales will even out the columns of what reads it.
            evened = torch.ones_like(columns) if is_table else _evened(factors)
            samples.append(rows * evened * (columns / evened**2).sum().sqrt())
            costs.append(columns / evened**2 / (columns / evened**2).sum() * samples[-1].square().sum())
            sizes.append(_width(factors).group_size)
    if not samples:
        return []
    rows, size = _fewer(torch.cat(samples), _STREAM_ROWS), max(sorted(set(sizes)), key=sizes.count)
    places, flips = grouping(
        rows[None], torch.stack(costs).sum(0)[None], size, 2 * _SWEEPS, signed=bool(signs)
    )
    return [order.change(_array(places)), *([signs.change(_array(flips))] if signs else [])]


def _evened(factors: Factors) -> Tensor:
    return (_sample(factors, _ROWS // 4).square().mean(0) + 1e-30).rsqrt()


def block_changes(links: Links, block: Block, floats: Floats) -> Iterator[Change]:
    """For the links whose rounded weights are in this block. Weights that do nothing may leave no answer."""
    return (change for change in _changes(links, block, floats) if _is_mild(change))


def _is_mild(change: Change) -> bool:
    if not np.isfinite(change.values).all():
        return False
    return change.kind != "mix" or bool(np.linalg.cond(change.values).max() < _LARGEST_STRETCH)


def _changes(links: Links, block: Block, floats: Floats) -> Iterator[Change]:
    scaled = []
    for norm in links.norms:
        if readers := [block[name] for name in norm.readers if name in block]:
            scaled.append(_norm_scales(norm, readers, floats))
    yield from scaled
    for link in links.heads:
        if {link.sides[0].tensor, *link.readers} <= block.keys():
            yield _mixing(link, block, scaled)
    for mlp in links.mlps:
        if reader := block.get(mlp.order.readers[0]):
            yield from _mlp_changes(mlp, reader)


def _norm_scales(norm: Channels, readers: list[Factors], floats: Floats) -> Change:
    costs = [_floored(each.fed_back.columns).mean(0) for each in readers]
    rows = [_sample(each, _ROWS // 2) * cost.sum().sqrt() for each, cost in zip(readers, costs, strict=True)]
    pooled = torch.stack([cost / cost.sum() for cost in costs]).mean(0)
    size = min(_width(each).group_size for each in readers)
    scales = 1 / _array(column_scales(_fewer(torch.cat(rows), _ROWS)[None], pooled[None], size)[0])
    # The scales are moved a little, so that the norm's dtype holds its new weight exactly.
    name, offset = norm.sides[0].tensor, np.float32(norm.sides[0].offset)
    old = floats.weights[name].read().astype(np.float32) + offset
    with np.errstate(all="ignore"):
        exact = ((old * scales - offset).astype(floats.dtypes[name]).astype(np.float32) + offset) / old
    return norm.change(np.where(np.abs(exact / scales - 1) < 0.5, exact, 1))


def _mixing(link: Channels, block: Block, scaled: list[Change]) -> Change:
    (heads, size, _), writing = link.shape, link.sides[0]
    writer, reader = block[writing.tensor], block[link.readers[0]]
    assert writer.outputs
    device, first = writer.fed_back.rows.device, slice(0, 1)
    places = torch.from_numpy(writing.places(writer.target.shape[1], heads * size)).to(device)
    ones = np.ones((1, writer.target.shape[2]), np.float32)
    scales = torch.from_numpy(through(ones, steps_by_tensor(scaled).get(writing.tensor, ()))[0]).to(device)
    values = (writer.target.read(first, device)[0, places] * scales).view(heads, size, -1)
    fisher = _head_blocks(writer.outputs.damped(first, OUTPUT_DAMPING)[0], places.view(heads, size))
    # G has a unit trace, and `rows` is in the units of the loss.
    fisher *= writer.plain.rows[0, places].sum() / fisher.diagonal(dim1=1, dim2=2).sum()
    columns = torch.arange(reader.target.shape[2], device=device).view(-1, size)
    hessians = _head_blocks(reader.inputs.damped(first, INPUT_DAMPING)[0], columns).view(
        heads, -1, size, size
    )
    outputs = _sample(reader, _ROWS // 4).unflatten(1, (heads, -1, size)).permute(1, 2, 0, 3)
    sizes = _width(writer).group_size, _width(reader).group_size
    values = values / (2 ** _width(writer).bits - 1)
    mixing = head_mixing(
        values, _floored(writer.fed_back.columns)[0] / scales**2, fisher, outputs, hessians, sizes
    )
    return link.change(_array(mixing))


def _head_blocks(chunks: Tensor, places: Tensor) -> Tensor:
    """`[heads, n, n]` at the `places` `[heads, n]` of the block-diagonal matrix `[chunks, size, size]`."""
    chunk, place = places // chunks.shape[1], places % chunks.shape[1]
    blocks = chunks[chunk[:, :, None], place[:, :, None], place[:, None]]
    return blocks * (chunk[:, :, None] == chunk[:, None])


def _mlp_changes(mlp: Mlp, reader: Factors) -> Iterator[Change]:
    experts, height, width = reader.target.shape
    size, is_signed = _width(reader).group_size, bool(mlp.scale and mlp.scale.is_signed)
    orders, factors = [], []
    for some in slabs(experts, height * width):
        weights = torch.stack([_sample(reader, _ROWS // 2, each) for each in range(some.start, some.stop)])
        costs = _floored(reader.fed_back.columns)[some]
        scales = column_scales(weights, costs, size) if mlp.scale else torch.ones_like(costs)
        order, signs = grouping(weights * scales[:, None], costs / scales**2, size, _SWEEPS, signed=is_signed)
        orders.append(order)
        if mlp.scale:
            weights = weights.gather(2, order[:, None].expand_as(weights)) * signs[:, None]
            factors.append(signs / column_scales(weights, costs.gather(1, order), size))
    yield mlp.order.change(_array(torch.cat(orders)))
    if mlp.scale:
        yield mlp.scale.change(_array(torch.cat(factors)))


def _sample(factors: Factors, count: int, expert: int | None = None) -> Tensor:
    """At most `count` rows of one expert or of all, times the root of their cost and over their top code."""
    costs = _floored(factors.fed_back.rows)
    costs = costs.flatten() if expert is None else costs[expert]
    chosen, gains = priority_sample(costs, count)
    rows = factors.target.read_chosen(chosen + (expert or 0) * factors.target.shape[1])
    return rows * (costs[chosen] * gains).sqrt()[:, None] / (2 ** _width(factors).bits - 1)


def _floored(costs: Tensor) -> Tensor:
    """A channel or an expert that this text hardly uses may matter to another."""
    return costs + _UNSEEN * costs.mean(0).median() + 1e-30


def _fewer(rows: Tensor, count: int) -> Tensor:
    chosen, gains = priority_sample(rows.square().sum(1), count)
    return rows[chosen] * gains.sqrt()[:, None]


def _width(factors: Factors) -> Width:
    assert factors.target.width
    return factors.target.width


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()
