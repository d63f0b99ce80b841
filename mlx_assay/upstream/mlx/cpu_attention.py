"""Patch MLX's attention, and its other uses of the exponential, with NumPy's, for many tokens on a CPU.

MLX's CPU exponential is twenty times slower than NumPy's, and would take half the time of reading a prompt.
In 16 bits this rounds where MLX's CPU attention does: the scaled queries, scores, weights and result.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlx_assay.upstream.mlx.compiling import uncompiled

# The short probe, on which the arithmetic is judged, stays below this and so runs MLX's own kernel.
_FEWEST_TOKENS = 256
_FEWEST_ELEMENTS = 4096
_QUERIES = 64
_FUTURE = np.triu(np.full((_QUERIES, _QUERIES), -np.inf, np.float32), 1)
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


@contextmanager
def quick_exponentials() -> Iterator[None]:
    """On a CPU, take over float32 attention under any mask, softmax, sigmoid and tanh.

    The patches evaluate at once and have no gradient.
    """
    with ExitStack() as stack:
        if mx.default_device() == mx.cpu:
            stack.enter_context(uncompiled())
            for owner, name, function in (
                (mx.fast, "scaled_dot_product_attention", _masked_attention),
                (mx, "softmax", _softmax),
                (mx, "sigmoid", partial(_each_element, _logistic)),
                (mx, "tanh", partial(_each_element, np.tanh)),
            ):
                stack.enter_context(patch.object(owner, name, partial(function, getattr(owner, name))))
        yield


def _masked_attention(
    stock: Any, q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, **rest: Any
) -> mx.array:
    is_usual = q.dtype == k.dtype == v.dtype == mx.float32 and q.ndim == 4 and len(q) == len(k) == len(v)
    is_large = is_usual and q[..., 0].size * k.shape[2] >= _FEWEST_ELEMENTS and q.shape[2] <= k.shape[2]
    if not is_large or any(value is not None for value in rest.values()):
        return stock(q, k, v, scale=scale, mask=mask, **rest)
    arrays = [q * scale, k, v]
    if isinstance(mask, mx.array):
        arrays.append(mask if mask.dtype == mx.bool_ else mask.astype(mx.float32))
    mx.eval(arrays)
    return mx.array(_attend(*map(np.asarray, arrays), causal=isinstance(mask, str), narrow=None))


def _softmax(stock: Any, x: mx.array, *args: Any, **named: Any) -> mx.array:
    if args or named.get("axis") != -1 or not _is_large(x):
        return stock(x, *args, **named)
    weights = _in_numpy(x).copy()
    with np.errstate(all="ignore"):
        weights /= _exponentiate(weights)
    return mx.array(weights)


def _each_element(function: Any, stock: Any, x: mx.array, **named: Any) -> mx.array:
    with np.errstate(all="ignore"):
        return mx.array(function(_in_numpy(x))) if _is_large(x) else stock(x, **named)


def _logistic(x: np.ndarray) -> np.ndarray:
    result = np.negative(x)
    np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def _is_large(x: Any) -> bool:
    return isinstance(x, mx.array) and x.dtype == mx.float32 and x.size >= _FEWEST_ELEMENTS


def _in_numpy(x: mx.array) -> np.ndarray:
    # An error that is raised while NumPy takes the buffer would end the process.
    mx.eval(x)
    return np.asarray(x)


def _exponentiate(scores: np.ndarray) -> np.ndarray:
    """Make them softmax's numerators, in place, and give its denominators."""
    scores -= scores.max(-1, keepdims=True)
    # Denormal weights would slow the product, and are below float32's rounding.
    np.exp(np.maximum(scores, -60, out=scores), out=scores)
    return scores.sum(-1, keepdims=True)


def _attend(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray | None = None, *, causal: bool, narrow: Any
) -> np.ndarray:
    """Each is `[batch, heads, tokens, size]`, and several query heads may share a head of keys."""
    (batch, heads, tokens, _), (_, key_heads, keys, _) = q.shape, k.shape
    result = np.empty((batch, heads, tokens, v.shape[-1]), np.float32)
    if mask is not None:
        term = np.where(mask, np.float32(0), np.finfo(np.float32).min) if mask.dtype == bool else mask
        mask = np.broadcast_to(term, (batch, heads, tokens, keys))
        # The keys after the last that a query sees are left out, as under the causal mask.
        is_seen = np.broadcast_to(term > np.finfo(np.float32).min, (*term.shape[:-2], tokens, keys))
        ends = keys - np.flip(is_seen.reshape(-1, tokens, keys).any(0), 1).argmax(1)
    with np.errstate(all="ignore"):
        for start in range(0, tokens, _QUERIES):
            stop = min(start + _QUERIES, tokens)
            count, seen = stop - start, keys - tokens + stop if causal else keys
            seen = seen if mask is None else ends[start:stop].max()
            # The heads that share a head of keys are rows of one product.
            grouped = q[:, :, start:stop].reshape(batch, key_heads, -1, q.shape[3]) @ k[:, :, :seen].mT
            scores = grouped.reshape(batch, heads, count, seen)
            if narrow:
                scores[...] = scores.astype(narrow)
            if causal:
                scores[..., -count:] += _FUTURE[:count, :count]
            if mask is not None:
                scores += mask[:, :, start:stop, :seen]
            sums: Any = _exponentiate(scores)
            if narrow:
                scores[...], sums = np.divide(scores, sums, out=scores).astype(narrow), 1
            mixed = scores.reshape(grouped.shape) @ v[:, :, :seen]
            result[:, :, start:stop] = mixed.reshape(batch, heads, count, -1) / sums
    return result
