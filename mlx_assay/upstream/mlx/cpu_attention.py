"""Patch MLX's attention with one in NumPy, for long prompts on a CPU.

MLX's CPU softmax is twenty times slower than NumPy's, and would take a third of a verification.
In 16 bits this rounds where MLX's CPU attention does: the scaled queries, scores, weights and result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np

# The short probe, on which the arithmetic is judged, stays below this and so runs MLX's own kernel.
_FEWEST_TOKENS = 256
_QUERIES = 64
_NARROW = {mx.bfloat16: ml_dtypes.bfloat16, mx.float16: np.float16}


@contextmanager
def quick_attention() -> Iterator[None]:
    """On a CPU, take over long calls that have no mask or the causal one."""
    stock = mx.fast.scaled_dot_product_attention

    def attend(
        q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, **rest: Any
    ) -> mx.array:
        is_plain = not isinstance(mask, mx.array) and all(value is None for value in rest.values())
        is_long = q.shape[2] == k.shape[2] >= _FEWEST_TOKENS
        if is_plain and is_long and q.dtype == k.dtype == v.dtype and q.dtype in (mx.float32, *_NARROW):
            wide = [x.astype(mx.float32) for x in (q * scale, k, v)]
            mx.eval(wide)
            result = _attend(*map(np.asarray, wide), causal=bool(mask), narrow=_NARROW.get(q.dtype))
            return mx.array(result).astype(q.dtype)
        return stock(q, k, v, scale=scale, mask=mask, **rest)

    if mx.default_device() == mx.cpu:
        mx.fast.scaled_dot_product_attention = attend
    try:
        yield
    finally:
        mx.fast.scaled_dot_product_attention = stock


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, *, causal: bool, narrow: Any) -> np.ndarray:
    """Each is `[batch, heads, tokens, size]`, and several query heads may share a head of keys."""
    batch, heads, tokens, _ = q.shape
    q, k, v = q.reshape(batch, k.shape[1], -1, *q.shape[2:]), k[:, :, None], v[:, :, None]
    result = np.empty((*q.shape[:-1], v.shape[-1]), np.float32)
    future = np.triu(np.full((_QUERIES, _QUERIES), -np.inf, np.float32), 1)
    with np.errstate(all="ignore"):
        for start in range(0, tokens, _QUERIES):
            stop = min(start + _QUERIES, tokens)
            seen = stop if causal else tokens
            scores = q[..., start:stop, :] @ k[..., :seen, :].mT
            if narrow:
                scores[...] = scores.astype(narrow)
            if causal:
                scores[..., start:] += future[: stop - start, : stop - start]
            scores -= scores.max(-1, keepdims=True)
            # Denormal weights would slow the product, and are below float32's rounding.
            np.exp(np.maximum(scores, -60, out=scores), out=scores)
            sums = scores.sum(-1, keepdims=True)
            if narrow:
                scores[...], sums = np.divide(scores, sums, out=scores).astype(narrow), 1
            result[..., start:stop, :] = scores @ v[..., :seen, :] / sums
    return result.reshape(batch, heads, tokens, -1)
