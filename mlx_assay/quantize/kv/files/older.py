"""The layouts of mlx-lm up to 0.31 and of Swift, where a cache's fields are text in the metadata."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from mlx_assay.quantize.kv.files.tidy import arrays_of, require
from mlx_assay.quantize.kv.files.trees import Flat, nested
from mlx_assay.quantize.kv.layers import kind

USER = "1."
"""The prefix of the user's metadata."""
SWIFT_STATE = "__mlx_lm_state_"
"""Swift's prefix for what a model keeps beside its cache, such as the positions of images."""
SWIFT_STATE_CLASS = "__mlx_lm_state_v1__:"
_STEP = 256


def read(flat: Flat) -> list[tuple[str, Any]]:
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


def build(name: str, state: Any) -> Any:
    tensors, fields = state
    if name == "CacheList":
        return stock.CacheList(*(build(*child) for child in _children(tensors, fields)))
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


def write_python(caches: list[Any]) -> Flat:
    classes, tensors, fields = zip(*map(_for_python, caches), strict=True)
    return Flat(dict(tree_flatten(tensors)), dict(tree_flatten([fields, {}, classes])))


def write_swift(caches: list[Any], class_prefix: str = "") -> Flat:
    classes, tensors, fields = zip(*map(_for_swift, caches), strict=True)
    names = [class_prefix + name for name in classes]
    return Flat(dict(tree_flatten(tensors)), dict(tree_flatten([fields, {}, names])))


def _for_python(cache: Any) -> tuple[str, Any, Any]:
    """Class, tensors and fields."""
    name, fields = kind(cache), []
    match name:
        case "CacheList":
            classes, tensors, child_fields = zip(*map(_for_python, cache.caches), strict=True)
            return name, tensors, (classes, child_fields)
        case "ArraysCache":
            return name, cache.cache, ""
        case "RotatingKVCache":
            fields = [cache.keep, cache.max_size, cache.offset, cache._idx]
        case "QuantizedKVCache":
            fields = [cache.offset, cache.group_size, cache.bits]
        case "ChunkedKVCache" if cache.chunk_size is None:
            name = "KVCache"
        case "ChunkedKVCache":
            fields = [cache.chunk_size, cache.start_position]
        case "BatchRotatingKVCache":
            # Its reader takes any text, "False" too, to mean that the ring has turned.
            fields = [cache.max_size, cache._offset, cache._idx, ""]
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
            fields = [cache.keep, cache.max_size, _STEP, cache.offset, cache._idx, *origin]
        case "QuantizedKVCache":
            fields = [_STEP, cache.offset, cache.group_size, cache.bits]
        case "ChunkedKVCache":
            fields = [cache.chunk_size, cache.start_position]
        case _:
            name, fields = "KVCache", [""]
    return name, arrays_of(cache), list(map(str, fields))
