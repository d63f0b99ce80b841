"""The bytes of a model's cache at one context length, under any setting."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.quantize.kv import Setting, make_cache
from mlx_assay.quantize.kv.files.tidy import leaves
from mlx_assay.quantize.kv.layers import kind
from mlx_assay.quantize.kv.setting import FLOAT_BITS

SIDES = ("keys", "values")


class Lane(NamedTuple):
    """One layer's keys, or its values."""

    layer: int
    side: str
    heads: int
    size: int
    tokens: int
    slides: bool


@dataclass(frozen=True)
class Sizes:
    lanes: list[Lane]
    """What can be quantized."""
    other_bytes: int
    layers: int
    float_bytes: int
    """Of one float."""

    @classmethod
    def of(cls, model: nn.Module, dtype: str, context: int) -> "Sizes":
        caches = make_cache(model, Setting((FLOAT_BITS,), (FLOAT_BITS,)))
        model(mx.array([[0]]), cache=caches)
        lanes, other, float_bytes = [], 0, FLOAT_DTYPES[dtype].itemsize
        for layer, cache in enumerate(caches):
            if kind(cache) != "PackedCache":
                other += sum(_passed_through(leaf, context, float_bytes) for leaf in leaves([cache]))
                continue
            tokens = min(context, cache.window or cache.chunk_size or context)
            for side, store in zip(SIDES, cache.stores, strict=False):
                _, heads, _, size = store.tail.shape
                lanes.append(Lane(layer, side, heads, size, tokens, tokens < context))
        return cls(lanes, other, len(caches), float_bytes)

    def lane(self, lane: Lane, bits: int, setting: Setting) -> int:
        """At the worst moment: a group that is one token short of whole is still in floats."""
        group = setting.group_size
        floats = setting.first + setting.recent + group - 1
        if bits == FLOAT_BITS or lane.tokens <= floats:
            return self._bytes(lane, lane.tokens, 0, bits, group)
        return self._bytes(lane, floats, lane.tokens - floats + lane.slides * (group - 1), bits, group)

    def total(self, setting: Setting | None) -> int:
        setting = setting or Setting((FLOAT_BITS,), (FLOAT_BITS,))
        widths = (getattr(setting.of_layer(lane.layer), lane.side)[0] for lane in self.lanes)
        return self.other_bytes + sum(map(self.lane, self.lanes, widths, [setting] * len(self.lanes)))

    def stock(self, bits: int, group_size: int = 64) -> int:
        """With every token at one width, as in mlx-lm."""
        return self.other_bytes + sum(
            self._bytes(lane, 0, lane.tokens, bits, group_size) for lane in self.lanes
        )

    def _bytes(self, lane: Lane, floats: int, packed: int, bits: int, group_size: int) -> int:
        per_channel = floats * self.float_bytes + packed * (bits / 8 + 2 * self.float_bytes / group_size)
        return math.ceil(lane.heads * lane.size * per_channel)


def _passed_through(cache: Any, context: int, float_bytes: int) -> int:
    if not isinstance(getattr(cache, "keys", None), mx.array):
        return cache.nbytes
    channels = sum(side[:, :, 0].size for side in (cache.keys, cache.values))
    return channels * min(context, getattr(cache, "max_size", context)) * float_bytes
