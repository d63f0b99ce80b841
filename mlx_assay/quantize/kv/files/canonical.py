"""Put caches in the form that a file holds.

`tidy` checks a cache, orders its tokens, and drops padding and trimmed tokens. `fitted` then changes its
width, within what the file's layout can store.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.kv.layers import QUANTIZABLE, kind, leaves, packed_from, tokens_in_order
from mlx_assay.quantize.kv.setting import FLOAT_BITS, Setting
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES
from mlx_assay.upstream.mlx_lm.kv import set_write_index, stock_copy, unrotate_batch, write_index

FLOAT_KINDS = (*QUANTIZABLE, "ConcatenateKVCache")
BATCH_KINDS = ("BatchKVCache", "BatchRotatingKVCache")
STOCK_KINDS = (*FLOAT_KINDS, *BATCH_KINDS, "QuantizedKVCache", "ArraysCache", "CacheList")

OWN_LAYOUT = "mlx-assay"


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
    result = stock_copy(cache)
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
        require(
            0 <= cache.keep < cache.max_size and 0 <= write_index(cache) <= stored, "its window is impossible"
        )
        slid = cache.offset > stored
        require(
            stored >= cache.max_size if slid else write_index(cache) == cache.offset, "tokens are missing"
        )
    else:
        start = getattr(cache, "start_position", 0)
        require(0 <= start <= cache.offset <= start + stored, "tokens are missing")
    cache.keys, cache.values = tokens_in_order(cache)
    if kind(cache) == "RotatingKVCache":
        set_write_index(cache, cache.keys.shape[2])


def _cut_batch(cache: Any) -> None:
    rows = cache.keys.shape[:1]
    require(cache.offset.shape == cache.left_padding.shape == rows, "its rows and offsets differ in number")
    require(0 <= write_index(cache) <= cache.keys.shape[2], "tokens are missing")
    if kind(cache) == "BatchRotatingKVCache":
        unrotate_batch(cache)
    real = (mx.arange(write_index(cache)) >= cache.left_padding[:, None])[:, None, :, None]
    cache.keys, cache.values = (
        mx.where(real, side[:, :, : write_index(cache)], 0) for side in (cache.keys, cache.values)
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


def fitted(caches: list[Any], layout: str, bits: int | None, *, nearest: bool) -> list[Any]:
    """Quantize tidy caches to `bits`, if given. With `nearest`, use the closest width the layout holds."""
    results, misfits = zip(*(_fit(cache, layout, bits) for cache in caches), strict=True)
    if reasons := list(dict.fromkeys(filter(None, misfits))):
        problem = f"The {layout} layout cannot hold {' or '.join(reasons)}."
        closest = f"The nearest that it can is {describe(list(results))}"
        if not nearest:
            raise InputError(f"{problem} {closest}: add --nearest for that, or give --layout {OWN_LAYOUT}.")
        notice(f"Note: {problem} {closest}.")
    for cache in leaves(results):
        if reason := _unheld(cache, layout):
            raise InputError(f"The {layout} layout cannot hold {reason}. The nearest that can is mlx-lm.")
    return list(results)


def describe(caches: list[Any]) -> str:
    """Such as "8 bits in 2 layers and floats in 10 layers"."""

    def width(cache: Any) -> str:
        if kind(cache) == "PackedCache":
            return f"{cache.setting.keys[0]}-bit keys with {cache.setting.values[0]}-bit values"
        return f"{cache.bits} bits" if kind(cache) == "QuantizedKVCache" else "floats"

    widths = list(map(width, caches))
    if len(set(widths)) == 1:
        return widths[0]
    return " and ".join(f"{name} in {widths.count(name)} of the layers" for name in dict.fromkeys(widths))


def in_floats(cache: Any) -> Any:
    if kind(cache) == "QuantizedKVCache":
        floats = stock.KVCache()
        if cache.keys is not None:
            width = {"group_size": cache.group_size, "bits": cache.bits, "mode": quantization_mode(cache)}
            floats.state = (
                *(mx.dequantize(*side, **width) for side in (cache.keys, cache.values)),
                cache.offset,
            )
        return floats
    if kind(cache) != "PackedCache":
        return cache
    cache.settle()
    state = (*([store.floats() for store in cache.stores] or (None, None)), cache.offset)
    if cache.window:
        return stock.RotatingKVCache.from_state((*state, cache.keep, cache.window, cache.held))
    if cache.chunk_size:
        return stock.ChunkedKVCache.from_state((*state, cache.chunk_size, cache.start_position))
    return stock.KVCache.from_state(state)


def cast(cache: Any, dtype: mx.Dtype) -> Any:
    """Float keys and values in another type. Recurrent states keep theirs, which is often wider."""
    if kind(cache) == "CacheList":
        return stock.CacheList(*(cast(child, dtype) for child in cache.caches))
    if isinstance(getattr(cache, "keys", None), mx.array):
        cache = copy.copy(cache)
        cache.keys, cache.values = cache.keys.astype(dtype), cache.values.astype(dtype)
    return cache


def _fit(cache: Any, layout: str, bits: int | None) -> tuple[Any, str | None]:
    """The cache, or else the nearest one and what the layout lacks."""
    name = kind(cache)
    if bits is None:
        if name == "PackedCache" and layout != OWN_LAYOUT:
            widest = max(*cache.setting.keys, *cache.setting.values)
            return _fit(cache, layout, widest)[0], "groups along tokens"
        if name == "QuantizedKVCache" and cache.keys and len(cache.keys) == 2 and layout != "swift":
            return _fit(cache, layout, 8)[0], f"the {quantization_mode(cache)} mode"
        return cache, None
    floats = in_floats(cache)
    if bits == FLOAT_BITS or name in ("ArraysCache", "CacheList"):
        return floats, None
    if kind(floats) not in QUANTIZABLE:
        return floats, f"a quantized {name}"
    if layout == OWN_LAYOUT:
        setting = cache.setting if name == "PackedCache" else Setting((bits,), (bits,))
        return packed_from(floats, replace(setting, keys=(bits,), values=(bits,))), None
    if name == "QuantizedKVCache" and cache.bits == bits and len(cache.keys or ()) != 2:
        return cache, None
    if kind(floats) != "KVCache":
        return floats, "a quantized sliding window" if hasattr(floats, "keep") else "quantized chunks"
    sizes = [side.shape[3] for side in (floats.keys, floats.values) if side is not None]
    for group_size in (64, 32):
        if not any(size % group_size for size in sizes):
            return floats.to_quantized(group_size, bits), None
    return floats, f"a quantized head size of {next(size for size in sizes if size % 32)}"


def _unheld(cache: Any, layout: str) -> str | None:
    if layout not in ("swift", "mlx-lm-0.31"):
        return None
    if getattr(cache, "start_position", 0):
        return "a chunked cache past its first chunk, which its reader would resume at the wrong position"
    if layout == "swift":
        return "a padded batch" if kind(cache) in BATCH_KINDS else None
    if kind(cache) != "ArraysCache":
        return "an empty layer" if cache.keys is None else None
    if cache.lengths is not None or (cache.left_padding is not None and cache.left_padding.max() > 0):
        return "the padding of a recurrent cache"
    return "an empty slot" if any(slot is None for slot in cache.cache) else None
