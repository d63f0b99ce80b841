"""The layouts of a prompt-cache file. Each is safetensors, with dotted names that spell out nested lists.

- mlx-lm 0.32 stores every field of a cache as a tensor. Our own layout is the same, with one more class.
- mlx-lm up to 0.31 stores those fields as text in the metadata.
- Swift's layout is like 0.31's, with flat lists and a few more fields.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from mlx_assay.quantize.kv.cache import PackedCache
from mlx_assay.quantize.kv.files.canonical import STOCK_KINDS, arrays_of, require
from mlx_assay.quantize.kv.layers import kind
from mlx_assay.quantize.kv.setting import Setting
from mlx_assay.quantize.kv.store import Store
from mlx_assay.upstream.mlx_lm.kv import columns_seen, write_index

_PATH = re.compile(r"[0-9]{1,5}(\.[0-9]{1,5}){0,11}")

USER_PREFIX_0_32 = "0."
"""The prefix of the user's metadata."""
_PACKED_FORMAT = 1

USER_PREFIX_0_31 = "1."
"""The prefix of the user's metadata."""
SWIFT_STATE = "__mlx_lm_state_"
"""Swift's prefix for what a model keeps beside its cache, such as the positions of images."""
SWIFT_STATE_CLASS = "__mlx_lm_state_v1__:"
_SWIFT_STEP = 256


class Flat(NamedTuple):
    tensors: dict[str, mx.array]
    metadata: dict[str, str]


def nested(table: Mapping[str, Any], prefix: str = "", *, gaps: bool = False) -> list[Any]:
    """The entries under a prefix. With `gaps`, one that is missing at the top is an empty list."""
    root: dict[int, Any] = {}
    for name, value in table.items():
        if name.startswith(prefix):
            if not _PATH.fullmatch(path := name.removeprefix(prefix)):
                raise ValueError(f"it has an entry named {name[:80]}")
            *parents, last = map(int, path.split("."))
            node = root
            for index in parents:
                node = node.setdefault(index, {})
            node[last] = value
    return _listed({index: [] for index in range(max(root, default=0)) if gaps} | root)


def _listed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and max(node) >= len(node):
        raise ValueError("an entry is missing")
    return [_listed(node[index]) for index in range(len(node))]


def is_0_32(metadata: dict[str, str]) -> bool:
    return metadata.get("2.0") == ""


def read_0_32(flat: Flat) -> list[tuple[str, Any]]:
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


def build_0_32(name: str, state: Any) -> Any:
    if name == "CacheList":
        return stock.CacheList(*(build_0_32(child, child_state) for child_state, child in state))
    if name == "PackedCache":
        return _packed_cache(*state)
    require(name in STOCK_KINDS, f"its class {name} is unknown")
    return getattr(stock, name).from_state(state)


def write_0_32(caches: list[Any]) -> Flat:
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


def read_0_31(flat: Flat) -> list[tuple[str, Any]]:
    """Each layer's class, with its tensors and fields."""
    classes, fields = nested(flat.metadata, "2."), nested(flat.metadata, "0.")
    tensors = nested(flat.tensors, gaps=True)
    require(len(tensors) <= len(classes) == len(fields), "its tables differ in their number of layers")
    tensors += [[]] * (len(classes) - len(tensors))
    names = [name.removeprefix(SWIFT_STATE_CLASS) for name in classes]
    return list(zip(names, zip(tensors, fields, strict=True), strict=True))


def is_swift(layers: list[tuple[str, Any]]) -> bool:
    """Swift's fields are always a flat list, and two classes have a step among them."""
    return all(
        isinstance(fields, list)
        and isinstance(fields[0], str)
        and len(fields) >= {"RotatingKVCache": 5, "QuantizedKVCache": 4}.get(name, 1)
        and not name.startswith("Batch")
        for name, (_, fields) in layers
    )


def build_0_31(name: str, state: Any) -> Any:
    tensors, fields = state
    if name == "CacheList":
        return stock.CacheList(*(build_0_31(*child) for child in _children(tensors, fields)))
    if name in ("ArraysCache", "MambaCache"):
        return _arrays_cache(name, tensors, fields)
    keys, values = tensors[:2] if tensors else (None, None)
    stored = keys.shape[2] if isinstance(keys, mx.array) else 0
    match name, fields:
        case "KVCache" | "KVCacheSimple" | "ConcatenateKVCache", _:
            return stock.KVCache.from_state((keys, values, stored))
        case "RotatingKVCache", [keep, size, offset, index] | [keep, size, _, offset, index, *_]:
            cache = stock.RotatingKVCache.from_state((keys, values, *map(int, (offset, keep, size, index))))
            cache.swift_origin = fields[5:]
            return cache
        case "QuantizedKVCache", [offset, group, bits] | [_, offset, group, bits]:
            parts = [part for _, part in tree_flatten(tensors)]
            sides = (parts[: len(parts) // 2] or None, parts[len(parts) // 2 :] or None)
            return stock.QuantizedKVCache.from_state((*sides, int(offset), int(group), int(bits)))
        case "ChunkedKVCache", [size, start]:
            size = None if size == "None" else int(size)
            return stock.ChunkedKVCache.from_state((keys, values, int(start) + stored, size, int(start)))
        case "BatchKVCache", _:
            return stock.BatchKVCache.from_state((*tensors, stored))
        case "BatchRotatingKVCache", [size, offset, index, rotated]:
            numbers = map(int, (size, offset, index))
            return stock.BatchRotatingKVCache.from_state((*tensors, *numbers, rotated == "True"))
    raise ValueError(f"its class {name} is unknown, or has the wrong fields")


def restore_offsets(caches: list[Any]) -> None:
    """A chunked cache is stored with its padding and no offset. A growing layer of the model has it."""
    growing = next((cache for cache in caches if kind(cache) == "KVCache"), None)
    for cache in caches:
        if growing and kind(cache) == "ChunkedKVCache" and 0 < cache.start_position < growing.offset:
            cache.offset = min(cache.offset, growing.offset)


def _children(tensors: list[Any], fields: Any) -> list[tuple[str, Any]]:
    require(len(fields) > 1, "the version that wrote it left out what its CacheList holds")
    if isinstance(fields[0], list):
        return list(zip(fields[0], zip(tensors, fields[1], strict=True), strict=True))
    children, rest = [], fields[1:]
    while rest:
        name, count, length = rest[0], int(rest[1]), int(rest[2])
        require(count >= 0 and length >= 0, "its CacheList has the wrong fields")
        children.append((name, (tensors[:count], rest[3 : 3 + length])))
        tensors, rest = tensors[count:], rest[3 + length :]
    require(len(children) == int(fields[0]) and not tensors, "its CacheList has the wrong fields")
    return children


def _arrays_cache(name: str, tensors: list[mx.array], fields: Any) -> Any:
    def numbers(index: int) -> list[int]:
        return [int(number) for text in fields[index : index + 1] for number in text.split(",") if number]

    slots: list[Any] = tensors
    if len(fields) > 1:
        require(0 <= int(fields[0]) <= 1000, "its number of slots is impossible")
        slots = [None] * int(fields[0])
        for index, tensor in zip(numbers(1), tensors, strict=True):
            slots[index] = tensor
    padding, lengths = (mx.array(row) if row else None for row in (numbers(2), numbers(3)))
    cache = stock.ArraysCache.from_state((slots, padding, lengths))
    cache.swift_class = name if isinstance(fields, list) else None
    return cache


def write_0_31(caches: list[Any]) -> Flat:
    classes, tensors, fields = zip(*map(_for_0_31, caches), strict=True)
    return Flat(dict(tree_flatten(tensors)), dict(tree_flatten([fields, {}, classes])))


def write_swift(caches: list[Any], class_prefix: str = "") -> Flat:
    classes, tensors, fields = zip(*map(_for_swift, caches), strict=True)
    names = [class_prefix + name for name in classes]
    return Flat(dict(tree_flatten(tensors)), dict(tree_flatten([fields, {}, names])))


def _for_0_31(cache: Any) -> tuple[str, Any, Any]:
    """Class, tensors and fields."""
    name, fields = kind(cache), []
    match name:
        case "CacheList":
            classes, tensors, child_fields = zip(*map(_for_0_31, cache.caches), strict=True)
            return name, tensors, (classes, child_fields)
        case "ArraysCache":
            return name, cache.cache, ""
        case "RotatingKVCache":
            fields = [cache.keep, cache.max_size, cache.offset, write_index(cache)]
        case "QuantizedKVCache":
            fields = [cache.offset, cache.group_size, cache.bits]
        case "ChunkedKVCache" if cache.chunk_size is None:
            name = "KVCache"
        case "ChunkedKVCache":
            fields = [cache.chunk_size, cache.start_position]
        case "BatchRotatingKVCache":
            # Its reader takes any text, "False" too, to mean that the ring has turned.
            fields = [cache.max_size, columns_seen(cache), write_index(cache), ""]
    rows = [cache.offset, cache.left_padding] if name.startswith("Batch") else []
    return name, [cache.keys, cache.values, *rows], list(map(str, fields)) or ""


def _for_swift(cache: Any) -> tuple[str, list[mx.array], list[str]]:
    name = kind(cache)
    fields: list[Any]
    match name:
        case "CacheList":
            tensors, fields = [], [len(cache.caches)]
            for child, child_tensors, child_fields in map(_for_swift, cache.caches):
                tensors += child_tensors
                fields += [child, len(child_tensors), len(child_fields), *child_fields]
            return name, tensors, list(map(str, fields))
        case "ArraysCache":
            # Swift's recurrent models ask for this subclass, which has two slots.
            name = getattr(cache, "swift_class", None) or ("MambaCache" if len(cache.cache) == 2 else name)
            present = [index for index, slot in enumerate(cache.cache) if slot is not None]
            rows: list[list[int]] = [
                [] if row is None else row.tolist() for row in (cache.left_padding, cache.lengths)
            ]
            lists = [present, *rows[: 2 if rows[1] else 1 if rows[0] else 0]]
            fields = [len(cache.cache), *(",".join(map(str, numbers)) for numbers in lists)]
        case "RotatingKVCache":
            # Without a sixth field, which older versions refuse, Swift takes the window for the model's own.
            origin = getattr(cache, "swift_origin", ["requested"] if cache.keep else [])
            fields = [cache.keep, cache.max_size, _SWIFT_STEP, cache.offset, write_index(cache), *origin]
        case "QuantizedKVCache":
            fields = [_SWIFT_STEP, cache.offset, cache.group_size, cache.bits]
        case "ChunkedKVCache":
            fields = [cache.chunk_size, cache.start_position]
        case _:
            name, fields = "KVCache", [""]
    return name, arrays_of(cache), list(map(str, fields))
