"""Let DeepSeek-V4's compressed keys overlap from one call to the next.

At a ratio of 4, a compressed key pools its own window of tokens and the one before. mlx-vlm's `Compressor`
looks for that one only among the windows of the same call, and its `PoolingCache` keeps no finished window.
So each key that is made while decoding pools half of its tokens.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_vlm.models.deepseek_v4.language import Compressor


class _Overlapping:
    """Stands in for a `PoolingCache` during one call, and puts the last finished window before the new."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._repeated = cache, 0

    def accumulate_windows(self, kv: mx.array, gate: mx.array, offset: int) -> tuple[mx.array, mx.array, int]:
        """Whole windows `[batch, tokens, size]` of each, and the position at which they start."""
        kv, gate, start = self._cache.accumulate_windows(kv, gate, offset)
        if not kv.size:
            return kv, gate, start
        ratio, last = self._cache.ratio, getattr(self._cache, "last_window", None)
        self._cache.last_window = kv[:, -ratio:], gate[:, -ratio:]
        if last is None:
            return kv, gate, start
        self._repeated = 1
        return mx.concatenate([last[0], kv], axis=1), mx.concatenate([last[1], gate], axis=1), start - ratio

    def update_and_fetch(self, pooled: mx.array) -> mx.array:
        return self._cache.update_and_fetch(pooled[:, self._repeated :])


class _OverlappingCompressor(Compressor):
    def __call__(self, x: mx.array, pool_cache: Any, offset: int) -> mx.array:
        return super().__call__(x, None if pool_cache is None else _Overlapping(pool_cache), offset)


def overlap_across_calls(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Compressor) and module.overlap:
            module.__class__ = _OverlappingCompressor
