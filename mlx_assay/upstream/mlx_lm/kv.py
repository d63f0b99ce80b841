"""What our KV caches need from mlx-lm's internals: its attention function, and its caches' private state.

mlx-lm's own hook for a quantized cache is a `bits` attribute. It allows one width and no tokens in floats,
which is too little for our caches. Each model file imports `scaled_dot_product_attention` by name, so that
name is rebound in each file. The same goes for mlx-vlm.

A rotating cache is a ring buffer, and only private fields say where the ring starts. We need them to
quantize such a cache, and to write the file layouts of mlx-lm 0.31 and Swift, which store them.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as stock

_NAME = "scaled_dot_product_attention"
_HOMES = ("mlx_lm.models.base", "mlx_vlm.models.base")
# The stock function's parameters after the queries, keys and values.
_PARAMETERS = ("cache", "scale", "mask", "sinks")


def patch_attention(model: nn.Module, key_type: type, attend: Callable[..., mx.array]) -> None:
    """Send attention to `attend` when the keys are a `key_type`. Any other call stays the stock one."""
    for module in {cls.__module__ for layer in model.modules() for cls in type(layer).__mro__}:
        names = vars(sys.modules[module]) if module in sys.modules else {}
        if getattr(names.get(_NAME), "__module__", None) in _HOMES:
            names[_NAME] = _PatchedAttention(names[_NAME], key_type, attend)


@dataclass(frozen=True)
class _PatchedAttention:
    stock: Callable[..., mx.array]
    key_type: type
    attend: Callable[..., mx.array]

    def __call__(self, queries: mx.array, keys: Any, values: Any, *more: Any, **named: Any) -> mx.array:
        if not isinstance(keys, self.key_type):
            return self.stock(queries, keys, values, *more, **named)
        named |= dict(zip(_PARAMETERS, more, strict=False))
        named.pop("cache", None)
        return self.attend(queries, keys, values, **named)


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
