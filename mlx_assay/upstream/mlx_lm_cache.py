"""The private state of mlx-lm's KV caches.

A rotating cache is a ring buffer, and only private fields say where the ring starts. We need them to
quantize such a cache, and to write the file layouts of mlx-lm 0.31 and Swift, which store them.
"""

from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock


def write_index(cache: Any) -> int:
    """The column where a rotating or batch cache puts its next token."""
    return cache._idx


def set_write_index(cache: Any, index: int) -> None:
    cache._idx = index


def columns_seen(cache: Any) -> int:
    """How many columns a `BatchRotatingKVCache` has been given, padding included."""
    return cache._offset


def window_in_order(cache: Any) -> tuple[mx.array, mx.array]:
    """A `RotatingKVCache`'s keys and values, oldest first, without the tokens that have left its window."""
    keys, values = (cache._temporal_order(side) for side in (cache.keys, cache.values))
    if (stale := keys.shape[2] - cache.max_size) > 0:
        return cache._trim(stale, keys), cache._trim(stale, values)
    return keys, values


def unrotate_batch(cache: Any) -> None:
    """Put a `BatchRotatingKVCache`'s tokens in order, in place."""
    cache._temporal_order()


def stock_copy(cache: Any) -> Any:
    """A shallow copy in mlx-lm's class of the same name. mlx-vlm has its own copies of these classes."""
    result = object.__new__(getattr(stock, type(cache).__name__))
    vars(result).update(vars(cache))
    return result


class PaddedWindow(stock.BatchRotatingKVCache):
    """mlx-lm's class misplaces the padding by a column when several tokens follow a turn of its ring."""

    def make_mask(self, count: int, *more: Any, **named: Any) -> mx.array:
        if count > 1:
            self._temporal_order()
        return super().make_mask(count, *more, **named)
