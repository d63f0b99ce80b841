"""A safetensors file's two tables, whose dotted names spell out nested lists."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx

_PATH = re.compile(r"[0-9]{1,5}(\.[0-9]{1,5}){0,11}")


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
