"""mlx-lm 0.32's layout, where every field is a tensor. Our own is the same with one more class."""

import json
from dataclasses import asdict
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from mlx_assay.quantize.kv.cache import PackedCache
from mlx_assay.quantize.kv.files.tidy import STOCK_KINDS, require
from mlx_assay.quantize.kv.files.trees import Flat, nested
from mlx_assay.quantize.kv.layers import kind
from mlx_assay.quantize.kv.setting import Setting
from mlx_assay.quantize.kv.store import Store

USER = "0."
"""The prefix of the user's metadata."""
_PACKED_FORMAT = 1


def recognizes(metadata: dict[str, str]) -> bool:
    return metadata.get("2.0") == ""


def read(flat: Flat) -> list[tuple[str, Any]]:
    """Each layer's class and state."""
    values: dict[str, Any] = dict(flat.tensors)
    for name, form in nested(flat.metadata, "2.")[1:]:
        if form == "string":
            values[name] = "".join(map(chr, values[name].tolist()))
        else:
            values[name] = None if form == "none" else values[name].item()
    classes, states = nested(flat.metadata, "1."), nested(values)
    require(len(classes) == len(states), f"it names {len(classes)} layers and holds {len(states)}")
    return list(zip(classes, states, strict=True))


def build(name: str, state: Any) -> Any:
    if name == "CacheList":
        return stock.CacheList(*(build(child, child_state) for child_state, child in state))
    if name == "PackedCache":
        return _packed_cache(*state)
    require(name in STOCK_KINDS, f"its class {name} is unknown")
    return getattr(stock, name).from_state(state)


def write(caches: list[Any]) -> Flat:
    tensors: dict[str, mx.array] = {}
    forms: list[Any] = [""]
    for name, value in tree_flatten([_state(cache) for cache in caches]):
        if isinstance(value, str):
            form, value = "string", list(map(ord, value))
        elif value is None:
            form, value = "none", []
        else:
            form = "" if isinstance(value, mx.array) else "scalar"
        tensors[name] = mx.array(value)
        forms += [(name, form)] if form else []
    return Flat(tensors, dict(tree_flatten([{}, list(map(kind, caches)), forms])))


def _state(cache: Any) -> Any:
    if kind(cache) != "PackedCache":
        return cache.state
    cache.settle()
    fields = {name: getattr(cache, name) for name in ("offset", "window", "keep", "chunk_size")}
    fields |= {"format": _PACKED_FORMAT, "setting": asdict(cache.setting)}
    stores = [[store.hidden, store.head, store.tail, *store.body] for store in cache.stores]
    return [json.dumps(fields), *stores]


def _packed_cache(text: str, *stores: list[Any]) -> PackedCache:
    fields = json.loads(text)
    require(fields["format"] == _PACKED_FORMAT, "it comes from a newer mlx-assay")
    setting = Setting.parse(fields["setting"])
    cache = PackedCache(setting, fields["window"], fields["keep"], fields["chunk_size"])
    cache.offset = fields["offset"]
    sides = ((setting.keys[0], setting.rotate_keys), (setting.values[0], False)) if stores else ()
    cache.stores = tuple(
        Store(bits, setting.group_size, rotated, head, tuple(body), tail, hidden)
        for (bits, rotated), (hidden, head, tail, *body) in zip(sides, stores, strict=True)
    )
    return cache
