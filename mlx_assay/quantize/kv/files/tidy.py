"""Caches as a file holds them: checked, in order, and with no padding or trimmed token."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from mlx_assay.quantize.kv.layers import QUANTIZABLE, kind, tokens_in_order
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES

FLOAT_KINDS = (*QUANTIZABLE, "ConcatenateKVCache")
BATCH_KINDS = ("BatchKVCache", "BatchRotatingKVCache")
STOCK_KINDS = (*FLOAT_KINDS, *BATCH_KINDS, "QuantizedKVCache", "ArraysCache", "CacheList")


def leaves(caches: Sequence[Any]) -> Iterator[Any]:
    for cache in caches:
        yield from leaves(cache.caches) if kind(cache) == "CacheList" else [cache]


def arrays_of(cache: Any) -> list[mx.array]:
    if kind(cache) == "PackedCache":
        return cache.state
    held = cache.cache if kind(cache) == "ArraysCache" else [cache.keys, cache.values]
    return [array for _, array in tree_flatten(held) if array is not None]


def position(caches: Sequence[Any]) -> int | None:
    """The tokens that have been read. Recurrent caches do not say."""
    offsets = [getattr(cache, "offset", None) for cache in leaves(caches)]
    return max((offset for offset in offsets if isinstance(offset, int)), default=None)


def quantization_mode(cache: Any) -> str:
    """No layout stores it, but only affine has biases, and each of the others has one width."""
    if len(cache.keys) == 3:
        return "affine"
    modes = [mode for mode, width in FLOAT_MODES.items() if width == (cache.bits, cache.group_size)]
    require(bool(modes) and cache.keys[1].dtype == mx.uint8, "its biases are missing")
    return modes[0]


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def tidy(cache: Any) -> Any:
    """A copy, in mlx-lm's class. Raises ValueError if the cache's parts contradict each other."""
    name = kind(cache)
    if name == "PackedCache":
        _check_packed(cache)
        return copy.copy(cache)
    require(name in STOCK_KINDS, f"no layout holds a {name}")
    if name == "CacheList":
        return stock.CacheList(*map(tidy, cache.caches))
    result = object.__new__(getattr(stock, name))
    vars(result).update(vars(cache))
    if name == "ArraysCache":
        slots = [*cache.cache, cache.left_padding, cache.lengths]
        require(all(isinstance(slot, mx.array | None) for slot in slots), "a tensor is missing")
        result.cache = list(cache.cache)
    elif cache.keys is None:
        require(cache.values is None and (name in BATCH_KINDS or not cache.offset), "a tensor is missing")
    elif name == "QuantizedKVCache":
        _check_quantized(cache)
        result.keys, result.values = (
            tuple(part[:, :, : cache.offset] for part in side) for side in (cache.keys, cache.values)
        )
    else:
        _check_floats(cache.keys, cache.values)
        (_cut_batch if name in BATCH_KINDS else _cut)(result)
    return result


def _check_floats(keys: Any, values: Any) -> None:
    for side in (keys, values):
        require(isinstance(side, mx.array), "a tensor is missing")
        require(side.ndim == 4 and mx.issubdtype(side.dtype, mx.floating), "a tensor has the wrong form")
    require(keys.shape[0:3:2] == values.shape[0:3:2], "its keys and values differ in length")


def _cut(cache: Any) -> None:
    stored = cache.keys.shape[2]
    require(type(cache.offset) is int, "its offset is not a whole number")
    if kind(cache) == "RotatingKVCache":
        require(0 <= cache.keep < cache.max_size and 0 <= cache._idx <= stored, "its window is impossible")
        slid = cache.offset > stored
        require(stored >= cache.max_size if slid else cache._idx == cache.offset, "tokens are missing")
    else:
        start = getattr(cache, "start_position", 0)
        require(0 <= start <= cache.offset <= start + stored, "tokens are missing")
    cache.keys, cache.values = tokens_in_order(cache)
    if kind(cache) == "RotatingKVCache":
        cache._idx = cache.keys.shape[2]


def _cut_batch(cache: Any) -> None:
    rows = cache.keys.shape[:1]
    require(cache.offset.shape == cache.left_padding.shape == rows, "its rows and offsets differ in number")
    require(0 <= cache._idx <= cache.keys.shape[2], "tokens are missing")
    if kind(cache) == "BatchRotatingKVCache":
        cache._temporal_order()
    real = (mx.arange(cache._idx) >= cache.left_padding[:, None])[:, None, :, None]
    cache.keys, cache.values = (
        mx.where(real, side[:, :, : cache._idx], 0) for side in (cache.keys, cache.values)
    )


def _check_quantized(cache: Any) -> None:
    require(len(cache.keys) == len(cache.values), "a tensor is missing")
    if quantization_mode(cache) == "affine":
        require(cache.bits in AFFINE_BITS and cache.group_size in AFFINE_GROUPS, "its width is impossible")
        _check_floats(cache.keys[1], cache.values[1])
    for side in (cache.keys, cache.values):
        _check_codes(side, cache.bits, cache.group_size)
        require(0 <= cache.offset <= side[0].shape[2], "tokens are missing")


def _check_codes(parts: Sequence[mx.array], bits: int, group_size: int) -> None:
    codes, scales, *biases = parts
    shape = (*scales.shape[:3], scales.shape[3] * group_size * bits // 32)
    fits = codes.dtype == mx.uint32 and codes.shape == shape and all(b.shape == scales.shape for b in biases)
    require(fits, f"its tensors are not {bits}-bit in groups of {group_size}")


def _check_packed(cache: Any) -> None:
    for store in cache.stores:
        _check_floats(store.head, store.head)
        _check_floats(store.tail, store.tail)
        require(store.head.shape[1::2] == store.tail.shape[1::2], "a tensor has the wrong form")
        if store.body:
            _check_codes(store.body, store.bits, store.group_size)
            rows = (*store.tail.shape[:2], store.tail.shape[3])
            require(len(store.body) == 3 and store.body[0].shape[:3] == rows, "a tensor has the wrong form")
        require(0 <= store.hidden <= store.packed and len(store) == cache.held, "tokens are missing")
    drops = cache.window or cache.chunk_size
    require(cache.held <= cache.offset if drops else cache.held == cache.offset, "tokens are missing")
    require(not cache.window or 0 <= cache.keep < cache.window, "its window is impossible")
