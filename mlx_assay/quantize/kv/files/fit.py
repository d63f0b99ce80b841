"""Quantize a file's caches, and keep them to what its layout can hold."""

import copy
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock

from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.kv.files.tidy import BATCH_KINDS, leaves, quantization_mode
from mlx_assay.quantize.kv.layers import QUANTIZABLE, kind, packed_from
from mlx_assay.quantize.kv.setting import FLOAT_BITS, Setting

OWN_LAYOUT = "mlx-assay"


def fitted(caches: list[Any], layout: str, bits: int | None, *, nearest: bool) -> list[Any]:
    """Tidy caches at `bits`, or as they are. With `nearest`, a width that the layout lacks gives way."""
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
