"""A model's list of caches: made in floats or quantized, alone or in pages, and reordered for beams."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.kv.attention import route_attention
from mlx_assay.quantize.kv.cache import PackedCache
from mlx_assay.quantize.kv.paged.cache import PagedCache, paging_for
from mlx_assay.quantize.kv.paged.tables import ABSENT, Tables
from mlx_assay.quantize.kv.setting import IN_FLOATS, Setting
from mlx_assay.upstream.mlx_lm.kv import window_in_order

# Classes go by name, since mlx-vlm has copies of mlx-lm's. A subclass may hold more, and is left alone.
QUANTIZABLE = ("KVCache", "RotatingKVCache", "ChunkedKVCache")
_ARRAYS_BY_ROW = (*QUANTIZABLE, "QuantizedKVCache", "BatchKVCache")


def kind(cache: Any) -> str:
    return type(cache).__name__


def leaves(caches: Sequence[Any]) -> Iterator[Any]:
    for cache in caches:
        yield from leaves(cache.caches) if kind(cache) == "CacheList" else [cache]


def make_cache(
    model: nn.Module, setting: Setting | None = None, left_padding: Sequence[int] | None = None
) -> list[Any]:
    """An empty cache for each layer. With `left_padding`, in pages, for rows that begin with that much."""
    if not (hasattr(model, "make_cache") or hasattr(model, "layers")):
        raise InputError("This model predicts no tokens, so it has no KV cache. Give a language model.")
    caches = make_prompt_cache(model)
    if left_padding is None or not any(left_padding):
        return caches if setting is None else quantize_cache(model, caches, setting)
    if not is_pageable(caches) or any(kind(cache) == "ChunkedKVCache" for cache in caches):
        raise InputError(
            "This model's cache cannot hold prompts of different lengths. Give one prompt at a time."
        )
    caches = paged_cache(model, setting)
    for cache in leaves(caches):
        if isinstance(cache, PagedCache):
            cache.select([ABSENT] * len(left_padding), left_padding)
        else:
            cache.left_padding = mx.array(left_padding)
    return caches


def is_pageable(caches: Sequence[Any]) -> bool:
    """Recurrent states have no pages, and are kept beside them."""
    return all(
        kind(cache) in (*QUANTIZABLE, "ArraysCache") and not getattr(cache, "keep", 0)
        for cache in leaves(caches)
    )


def paged_cache(model: nn.Module, setting: Setting | None) -> list[Any]:
    """For one empty sequence of a model whose caches are pageable. Composite caches stay in floats."""
    empty_tables = functools.cache(Tables)

    def paged(cache: Any, own: Setting, window: int | None) -> Any:
        if kind(cache) == "CacheList":
            return type(cache)(*(paged(child, IN_FLOATS, None) for child in cache.caches))
        if kind(cache) not in QUANTIZABLE:
            return cache
        if chunk_size := getattr(cache, "chunk_size", None):
            window = chunk_size + 1
        return PagedCache(own, empty_tables(paging_for(own, getattr(cache, "max_size", window))))

    route_attention(model)
    caches = make_prompt_cache(model)
    settings = [IN_FLOATS] * len(caches) if setting is None else _by_layer(model, caches, setting)
    return list(map(paged, caches, settings, _masked_windows(model, len(caches))))


def into_pages(model: nn.Module, caches: list[Any]) -> list[Any]:
    """One sequence's caches, with each layer in pages if it can be. mlx-lm's quantized ones cannot."""

    def paged(cache: Any) -> Any:
        plain = packed_from(cache, IN_FLOATS) if kind(cache) in QUANTIZABLE else cache
        if (
            kind(plain) != "PackedCache"
            or plain.keep
            or (plain.start_position and not plain.setting.is_floats)
        ):
            return cache
        result = PagedCache.of(plain)
        vars(result)["embeddings"] = getattr(cache, "embeddings", None)
        return result

    route_attention(model)
    return list(map(paged, caches))


def quantize_cache(model: nn.Module, caches: list[Any], setting: Setting) -> list[Any]:
    """Quantized caches with the same tokens. Recurrent, composite and quantized ones pass through."""
    route_attention(model)
    settings, windows = _by_layer(model, caches, setting), _masked_windows(model, len(caches))
    return [
        packed_from(cache, own, window) if kind(cache) in QUANTIZABLE else cache
        for cache, own, window in zip(caches, settings, windows, strict=True)
    ]


def _by_layer(model: nn.Module, caches: list[Any], setting: Setting) -> list[Setting]:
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
    return [setting.of_layer(layer) for layer in layers]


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
