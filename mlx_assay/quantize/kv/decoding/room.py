"""Measure a model's `Room`: what its paged cache may hold, and what a sequence takes of that."""

from collections import Counter

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.macos import machine_memory
from mlx_assay.quantize.kv.decoding.request import MOST_TOKENS, Room
from mlx_assay.quantize.kv.decoding.single import PREFILL_TOKENS, read_into
from mlx_assay.quantize.kv.layers import is_pageable, kind, leaves, make_cache, paged_cache
from mlx_assay.quantize.kv.paged.tables import PAGE
from mlx_assay.quantize.kv.setting import FLOAT_BITS, Setting

# Of the memory that the weights leave. Activations, and the system, need the rest.
_SHARE = 0.75


def room_for(model: nn.Module, setting: Setting | None, size: int | None = None) -> Room:
    """It runs the model on one token, to see the shapes of its pages."""
    if not is_pageable(make_cache(model)):
        return Room()
    read_into(model, mx.array([[0]]), cache := paged_cache(model, setting))
    fixed, rates = 0, Counter[int]()
    for layer in leaves(cache):
        if kind(layer) != "PagedCache":
            fixed += layer.nbytes
            continue
        paging = layer.tables.paging
        held = paging.window + max(PREFILL_TOKENS, paging.group) if paging.window else MOST_TOKENS
        in_floats = min(held, max(paging.first + paging.recent + paging.group, paging.start))
        for pool in layer.pools:
            channels, item = pool.heads * pool.size, pool.empty.tail.dtype.size
            bits = pool.empty.bits
            packed = 8 * item if bits == FLOAT_BITS or not paging.group else bits + 16 * item / paging.group
            fixed += channels * item * PAGE * (2 if paging.group else 1)
            # In bits, which a Counter can add.
            rates[held] += int(channels * packed)
            rates[in_floats] += channels * 8 * item - int(channels * packed)
    size = int(_SHARE * max(_memory() - mx.get_active_memory(), 0)) if size is None else size
    return Room(size, fixed, tuple((bits / 8, tokens) for tokens, bits in rates.items()))


def _memory() -> int:
    device = mx.device_info()
    return int(
        device.get("max_recommended_working_set_size") or device.get("total_memory") or machine_memory()
    )
