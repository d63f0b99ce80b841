"""Patch MLX's attention with one in NumPy, for long prompts on a CPU.

MLX's CPU softmax is twenty times slower than NumPy's, and would take a third of a verification.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

# The short probe, on which the arithmetic is judged, stays below this and so runs MLX's own kernel.
_FEWEST_TOKENS = 256
_QUERIES = 64


@contextmanager
def quick_attention() -> Iterator[None]:
    """On a CPU, take over long float32 calls that have no mask or the causal one."""
    stock = mx.fast.scaled_dot_product_attention

    def attend(
        q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, **rest: Any
    ) -> mx.array:
        is_plain = not isinstance(mask, mx.array) and all(value is None for value in rest.values())
        is_long = q.shape[2] == k.shape[2] >= _FEWEST_TOKENS
        if is_plain and is_long and q.dtype == k.dtype == v.dtype == mx.float32:
            mx.eval(q, k, v)
            return mx.array(
                _attend(np.asarray(q) * np.float32(scale), np.asarray(k), np.asarray(v), bool(mask))
            )
        return stock(q, k, v, scale=scale, mask=mask, **rest)

    if mx.default_device() == mx.cpu:
        mx.fast.scaled_dot_product_attention = attend
    try:
        yield
    finally:
        mx.fast.scaled_dot_product_attention = stock


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> np.ndarray:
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
            if causal:
                scores[..., start:] += future[: stop - start, : stop - start]
            scores -= scores.max(-1, keepdims=True)
            # Denormal weights would slow the product, and are below float32's rounding.
            np.exp(np.maximum(scores, -60, out=scores), out=scores)
            result[..., start:stop, :] = scores @ v[..., :seen, :] / scores.sum(-1, keepdims=True)
    return result.reshape(batch, heads, tokens, -1)
