"""Tensor parallel: each rank holds some heads, some of every MLP or expert, and some of the vocabulary.

MLX's `shard_inplace` cuts the layers and leaves them their classes, so they can still be expanded or tuned.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers.distributed import shard_inplace
from mlx.utils import tree_map

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.distributed.ranks import Ranks, exchanged
from mlx_assay.errors import InputError
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.decoder import Args, CausalLM
from mlx_assay.models.registry import own_families

_CUT_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj")
_CUT_BY_INPUTS = ("o_proj", "down_proj")


def check_divides(checkpoint: Checkpoint, count: int) -> None:
    """Refuse a count that does not leave every rank whole heads and whole quantization groups."""
    types = sorted(name for name, family in own_families().items() if family.shards)
    if (model_type := checkpoint.config.get("model_type")) not in types:
        raise InputError(
            f"Tensor parallel runs {', '.join(types)}, and this is {model_type}. Use --parallel pipeline."
        )
    model = lazy_model(checkpoint)
    heads, width = model.args.num_key_value_heads, model.args.intermediate_size
    groups = [
        layer.scales.shape[-1]
        for _, name, layer in _projections(model)
        if name in _CUT_BY_INPUTS and "scales" in layer
    ]
    most = math.gcd(heads, width, *groups)
    if most % count:
        counts = ", ".join(str(other) for other in range(1, most + 1) if not most % other)
        raise InputError(
            f"{count} ranks do not divide this model's {heads} key-value heads, its MLP width of {width} and "
            f"any quantization groups. These counts do: {counts}. Use one of them, or --parallel pipeline."
        )


def shard(model: CausalLM, ranks: Ranks) -> CausalLM:
    """Cut a model that is not read yet down to this rank's share, holding one whole tensor at a time."""
    for parent, name, layer in list(_projections(model)):
        _cut(layer, name, model.args)
        if name in _CUT_BY_INPUTS and "bias" in layer and not ranks.leads:
            # The ranks' results are added up, and the bias must count once.
            layer.bias = mx.zeros_like(layer.bias)
        if name == "o_proj":
            parent.n_heads //= ranks.size
            parent.n_kv_heads //= ranks.size
    for layer in model.layers:
        # Experts are weighted and added first, so that one state a token crosses the network.
        for name in {"self_attn", "mlp", "block_sparse_moe"} & layer.keys():
            layer[name] = _Summed(layer[name])
    model.model.embed_tokens = _ShardedEmbedding(model.model.embed_tokens, ranks)
    if "lm_head" in model:
        model.lm_head = _Head(model.lm_head, ranks)
    return model


def _projections(model: CausalLM) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for layer in model.layers:
        for parent in layer.modules():
            for name in _CUT_BY_OUTPUTS + _CUT_BY_INPUTS:
                if name in parent:
                    yield parent, name, parent[name]


def _cut(layer: nn.Module, name: str, args: Args) -> None:
    """Weights, scales and biases are `[outputs, inputs]`, after any axis of experts."""
    queries, keys = args.num_attention_heads * args.head_dim, args.num_key_value_heads * args.head_dim
    segments = {"qkv_proj": [queries, queries + keys], "gate_up_proj": 2}.get(name, 1)

    def axis_and_segments(path: str, _: mx.array) -> tuple[int, Any] | None:
        if path == "bias":
            return None if name in _CUT_BY_INPUTS else (-1, segments)
        return None if path == "global_scale" else (-1 if name in _CUT_BY_INPUTS else -2, segments)

    shard_inplace(layer, axis_and_segments)
    # MLX leaves a cut as a view where it saves under 16 kB, which keeps the whole. Indexing always copies.
    layer.update(tree_map(lambda array: array[mx.arange(len(array))], layer.parameters()))
    mx.eval(layer.parameters())


def _combined(collective: Callable[[mx.array], mx.array], share: mx.array) -> mx.array:
    """`share` is `[batch, tokens, ...]`. Over a prompt, a slower rank may keep the others waiting for long.

    One token's layer takes milliseconds, and the embedding has just brought the ranks into step. So those
    collectives stay in the graph, which spares two round trips to the GPU in each layer.
    """
    return exchanged(collective, share) if share.shape[1] > 1 else collective(share)


class _Summed(nn.Module):
    def __init__(self, share: nn.Module) -> None:
        super().__init__()
        self.share = share

    def __call__(self, *arguments: Any) -> mx.array:
        return _combined(mx.distributed.all_sum, self.share(*arguments))


class _Head(nn.Module):
    """Some rows of the vocabulary. Logits are gathered, so that unlike chips still choose the same token."""

    def __init__(self, layer: nn.Module, ranks: Ranks) -> None:
        super().__init__()
        self.vocabulary = len(layer.weight)
        self.rows = -(-self.vocabulary // ranks.size)
        self.start = ranks.rank * self.rows
        # A vocabulary that does not divide has its last row repeated, and those logits are dropped.
        own = mx.minimum(mx.arange(self.start, self.start + self.rows), self.vocabulary - 1)
        layer.update(tree_map(lambda array: array[own] if array.ndim else array, layer.parameters()))
        mx.eval(layer.parameters())
        self.share = layer

    def __call__(self, hidden: mx.array) -> mx.array:
        return self._gathered(self.share(hidden))

    def _gathered(self, logits: mx.array) -> mx.array:
        """`[batch, tokens, rows]` on each rank to `[batch, tokens, vocabulary]`."""
        shares = _combined(mx.distributed.all_gather, logits).reshape(-1, *logits.shape)
        return mx.moveaxis(shares, 0, -2).flatten(-2)[..., : self.vocabulary]


class _ShardedEmbedding(_Head):
    def __call__(self, ids: mx.array) -> mx.array:
        rows = ids.astype(mx.int32) - self.start
        own = mx.clip(rows, 0, self.rows - 1)
        return exchanged(mx.distributed.all_sum, mx.where((rows == own)[..., None], self.share(own), 0))

    def as_linear(self, hidden: mx.array) -> mx.array:
        return self._gathered(self.share.as_linear(hidden))
