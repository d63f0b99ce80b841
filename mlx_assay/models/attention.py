"""The one place where our models attend, so that a cache can take the work over."""

from typing import Any, TypeAlias

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask, scaled_dot_product_attention

Mask: TypeAlias = mx.array | str | None


def attend(
    queries: mx.array, keys: mx.array, values: mx.array, cache: Any, *, scale: float, mask: Mask
) -> mx.array:
    """Add the new keys and values to the cache, and attend to all that it holds.

    Each array is `[batch, heads, new tokens, head size]`, and so is the result.
    """
    if hasattr(cache, "attend"):
        return cache.attend(queries, keys, values, scale=scale, mask=mask)
    if cache is not None:
        keys, values = cache.update_and_fetch(keys, values)
    return scaled_dot_product_attention(queries, keys, values, cache, scale, mask)


def attention_weights(scores: mx.array, sinks: mx.array | None) -> mx.array:
    """The softmax of `[batch, heads, queries, keys]`, in which each head's sink takes a share."""
    if sinks is None:
        return mx.softmax(scores, axis=-1)
    sink_scores = mx.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
    return mx.softmax(mx.concatenate([scores, sink_scores], axis=3), axis=-1)[..., :-1]


def causal_mask(hidden: mx.array, cache: Any, window: int | None) -> Mask:
    """The mask for `[batch, new tokens, hidden]`. A window that nothing has left yet costs no array."""
    offset = 0 if cache is None else cache.offset
    if window and isinstance(offset, int) and offset + hidden.shape[1] <= window:
        window = None
    return create_attention_mask(hidden, cache, window_size=window)


def split_heads(x: mx.array, heads: int) -> mx.array:
    """`[batch, tokens, heads × size]` to `[batch, heads, tokens, size]`."""
    return mx.unflatten(x, -1, (heads, -1)).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(-2)
