"""Attention on a quantized cache, and the route to it and to pages from any mlx-lm model."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_causal_mask

from mlx_assay.models.attention import Mask, attention_weights
from mlx_assay.quantize.kv.paged.runs import Pages, attend_pages
from mlx_assay.quantize.kv.store import Store
from mlx_assay.upstream.mlx_lm.kv import patch_attention

# Scores are held for this many queries at a time.
_QUERIES_AT_ONCE = 256


class Fetched(mx.array):
    """What a cache gives a model: its keys or values as floats that are not computed yet.

    `attend` reads `stored`, and so the floats never are. A model that does arithmetic of its own on them
    computes them, one layer at a time, and is still right.
    """

    stored: Store | Pages

    @classmethod
    def of(cls, floats: mx.array, stored: Store | Pages) -> "Fetched":
        fetched = cls(floats)
        fetched.stored = stored
        return fetched


def attend(queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
    """`mx.fast.scaled_dot_product_attention` for what `update_and_fetch` returned."""
    match getattr(keys, "stored", None), getattr(values, "stored", None):
        case Store() as key_store, Store() as value_store:
            return attend_stores(queries, key_store, value_store, **options)
        case Pages() as key_pages, Pages() as value_pages:
            return attend_pages(queries, key_pages, value_pages, **options)
    return mx.fast.scaled_dot_product_attention(queries, keys, values, **options)


def attend_stores(
    queries: mx.array,
    keys: Store,
    values: Store,
    *,
    scale: float,
    mask: Mask = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """Queries `[batch, heads, count, size]` for the last `count` tokens, to their outputs."""
    batch, heads, count, _ = queries.shape
    if not count:
        return mx.zeros((batch, heads, 0, values.tail.shape[3]), queries.dtype)
    if not (keys.body or values.body):
        floats = (store.floats().astype(queries.dtype) for store in (keys, values))
        return mx.fast.scaled_dot_product_attention(queries, *floats, scale=scale, mask=mask, sinks=sinks)
    table = create_causal_mask(count, len(keys) - count) if isinstance(mask, str) else mask
    if count <= _QUERIES_AT_ONCE:
        return _attend(queries, keys, values, scale, table, sinks)
    if table is not None:
        table = mx.broadcast_to(table, (*table.shape[:-2], count, len(keys)))
    outputs = []
    for start in range(0, count, _QUERIES_AT_ONCE):
        block = (..., slice(start, start + _QUERIES_AT_ONCE), slice(None))
        outputs.append(
            _attend(queries[block], keys, values, scale, None if table is None else table[block], sinks)
        )
        mx.eval(outputs[-1])
    return mx.concatenate(outputs, axis=2)


def _attend(
    queries: mx.array, keys: Store, values: Store, scale: float, mask: mx.array | None, sinks: mx.array | None
) -> mx.array:
    batch, heads, count, size = queries.shape
    # The heads that share a key head become rows of one product, so no key is repeated.
    grouped = (batch, keys.tail.shape[1], -1)
    # Float32, as in the fused kernel: outlier channels give scores that 16 bits round badly or overflow.
    rows = (queries.astype(mx.float32) * scale).reshape(*grouped, size)
    scores = keys.scores(rows).reshape(batch, heads, count, -1)
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(mx.float32).min) if mask.dtype == mx.bool_ else scores + mask
    weights = attention_weights(scores, sinks)
    output = values.mix(weights.reshape(*grouped, len(keys)))
    return output.reshape(batch, heads, count, -1).astype(queries.dtype)


def route_attention(model: nn.Module) -> None:
    """Make the model call `attend` whenever its keys come from one of our caches."""
    patch_attention(model, Fetched, attend)
