"""A model's list of caches: made in floats or quantized, alone or for a batch, and reordered for beams."""

import sys
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.kv.attention import route_attention
from mlx_assay.quantize.kv.cache import PackedCache, PaddedCache
from mlx_assay.quantize.kv.setting import FLOAT_BITS, Setting
from mlx_assay.upstream.mlx_lm.kv import PaddedWindow, window_in_order

# Classes go by name, since mlx-vlm has copies of mlx-lm's. A subclass may hold more, and is left alone.
QUANTIZABLE = ("KVCache", "RotatingKVCache", "ChunkedKVCache")
_ARRAYS_BY_ROW = (*QUANTIZABLE, "QuantizedKVCache", "BatchKVCache", "PaddedWindow")


def kind(cache: Any) -> str:
    return type(cache).__name__


def make_cache(
    model: nn.Module, setting: Setting | None = None, left_padding: Sequence[int] | None = None
) -> list[Any]:
    """An empty cache for each layer. With `left_padding`, for a batch whose rows begin with that much."""
    if not (hasattr(model, "make_cache") or hasattr(model, "layers")):
        raise InputError("This model predicts no tokens, so it has no KV cache. Give a language model.")
    caches = make_prompt_cache(model)
    if setting is not None:
        caches = quantize_cache(model, caches, setting)
    if left_padding is None or not any(left_padding):
        return caches
    return [_padded(cache, list(left_padding)) for cache in caches]


def quantize_cache(model: nn.Module, caches: list[Any], setting: Setting) -> list[Any]:
    """Quantized caches with the same tokens. Recurrent, composite and quantized ones pass through."""
    # A part of a split model knows which layers it has.
    layers = getattr(model, "span", range(len(caches)))
    depth = getattr(model, "depth", len(caches)) if hasattr(model, "span") else len(caches)
    if len(setting.keys) not in (1, depth):
        raise InputError(
            f"The KV setting is for {len(setting.keys)} layers, and this model caches {depth}. "
            "Run `mlx-assay kv profile` again, or give --kv-bits."
        )
    if len(caches) == depth and not any(kind(cache) in QUANTIZABLE for cache in caches):
        notice("Note: this model's caches are all recurrent or composite, and stay in floats.")
    route_attention(model)
    return [
        packed_from(cache, setting.of_layer(layer), window) if kind(cache) in QUANTIZABLE else cache
        for cache, layer, window in zip(caches, layers, _masked_windows(model, len(caches)), strict=True)
    ]


def packed_from(cache: Any, setting: Setting, window: int | None = None) -> PackedCache:
    """One layer's float cache, quantized."""
    window, keep = getattr(cache, "max_size", window), getattr(cache, "keep", 0)
    packed = PackedCache(setting, window, keep, getattr(cache, "chunk_size", None))
    if cache.keys is not None:
        packed.append(*tokens_in_order(cache))
        packed.offset = cache.offset
        packed.settle()
    if hasattr(cache, "embeddings"):
        vars(packed)["embeddings"] = cache.embeddings
    return packed


def tokens_in_order(cache: Any) -> tuple[mx.array, mx.array]:
    """What a float cache holds, oldest first, with no padding and nothing trimmed or out of its window."""
    if kind(cache) != "RotatingKVCache":
        held = cache.offset - getattr(cache, "start_position", 0)
        return cache.keys[:, :, :held], cache.values[:, :, :held]
    return window_in_order(cache)


def reorder(caches: Sequence[Any], rows: mx.array | Sequence[int]) -> None:
    """Make row `i` a copy of what row `rows[i]` was. The number of rows may change."""
    rows = mx.array(rows)
    for cache in caches:
        by_row = ["embeddings"]
        if kind(cache) == "CacheList":
            reorder(cache.caches, rows)
        # Not through their own `filter`, which shifts columns that `embeddings` must match.
        elif kind(cache) in _ARRAYS_BY_ROW:
            by_row += ["keys", "values", "offset", "left_padding"]
        elif hasattr(cache, "filter"):
            cache.filter(rows)
        else:
            raise InputError(f"This model's {kind(cache)} cannot be copied for beams. Leave out --beams.")
        for name in by_row:
            if isinstance(arrays := getattr(cache, name, None), mx.array | tuple | list):
                setattr(cache, name, tree_map(lambda array: array[rows], arrays))


def _masked_windows(model: nn.Module, count: int) -> list[int | None]:
    """Our own layers mask their window over a growing cache. A quantized one drops what is masked."""
    layers = getattr(model, "layers", ())
    if len(layers) == count and all(type(layer).__module__.startswith("mlx_assay.") for layer in layers):
        return [getattr(layer, "window", None) for layer in layers]
    return [None] * count


def _padded(cache: Any, left_padding: list[int]) -> Any:
    classes = sys.modules[type(cache).__module__]
    match kind(cache):
        case "PackedCache" if not cache.chunk_size:
            return PaddedCache(cache, left_padding)
        case "KVCache":
            return classes.BatchKVCache(left_padding)
        case "RotatingKVCache" if cache.keep:
            return PaddedCache(packed_from(cache, Setting((FLOAT_BITS,), (FLOAT_BITS,))), left_padding)
        case "RotatingKVCache":
            return PaddedWindow(cache.max_size, left_padding)
        case "ArraysCache":
            cache.left_padding = mx.array(left_padding)
            return cache
        case "CacheList":
            return classes.CacheList(*(_padded(child, left_padding) for child in cache.caches))
    raise InputError(
        "This model's cache cannot hold prompts of different lengths. Give one prompt at a time."
    )
