"""Patch MLX's CPU products of quantized and 16-bit weights, which are many times slower than a BLAS.

As on a GPU, each sum is taken in float32 and the result is rounded once to the dtype. Quantized weights are
decoded exactly, as Metal does when it generates a token. Nothing else rounds differently.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np

from mlx_assay.kernels import expand_packed

_NARROW = (mx.bfloat16, mx.float16)
_CHUNK_ELEMENTS = 1 << 20
Rows = Callable[[Any], np.ndarray]
"""The float32 weights `[outputs, inputs]` at an index: a slice of rows, or an expert and such a slice."""


@contextmanager
def quick_products() -> Iterator[None]:
    """The patches evaluate at once, so a model that compiles its functions must run `uncompiled`."""
    replacements = [
        (mx.array, "__matmul__", _matmul),
        (mx, "matmul", _matmul),
        (mx, "addmm", _addmm),
        (mx, "gather_mm", _gather_mm),
        (mx, "quantized_matmul", _quantized),
        (mx, "gather_qmm", _quantized),
        (mx, "sigmoid", _sigmoid),
    ]
    with ExitStack() as stack:
        for owner, name, function in replacements:
            stack.enter_context(patch.object(owner, name, _in_place_of(getattr(owner, name), function)))
        yield


def _in_place_of(stock: Any, function: Any) -> Any:
    return lambda *args, **kwargs: function(stock, *args, **kwargs)


def _matmul(stock: Any, a: mx.array, b: mx.array, **rest: Any) -> mx.array:
    if not (isinstance(b, mx.array) and b.dtype in _NARROW and a.dtype in (b.dtype, mx.float32)):
        return stock(a, b, **rest)
    wide = a.astype(mx.float32)
    if b.ndim != 2 or b.size <= 4 * _CHUNK_ELEMENTS:
        return stock(wide, b.astype(mx.float32)).astype(a.dtype)
    # A head would take twice its own memory again in float32.
    pieces, step = [], max(1, _CHUNK_ELEMENTS // len(b))
    for start in range(0, b.shape[1], step):
        pieces.append(stock(wide, b.T[start : start + step].astype(mx.float32).T).astype(a.dtype))
        mx.eval(pieces[-1])
    return mx.concatenate(pieces, axis=-1)


def _addmm(stock: Any, c: mx.array, a: mx.array, b: mx.array, *args: Any, **rest: Any) -> mx.array:
    if not (a.dtype == b.dtype == c.dtype and a.dtype in _NARROW):
        return stock(c, a, b, *args, **rest)
    return stock(*(x.astype(mx.float32) for x in (c, a, b)), *args, **rest).astype(a.dtype)


def _gather_mm(stock: Any, x: mx.array, w: mx.array, *args: Any, **given: Any) -> mx.array:
    if args or w.ndim != 3 or given.keys() - {"sorted_indices"} != {"rhs_indices"}:
        dtype = mx.result_type(x, w)
        return stock(x.astype(mx.float32), w.astype(mx.float32), *args, **given).astype(dtype)
    weights = w.swapaxes(-1, -2)

    def rows(index: Any) -> np.ndarray:
        return np.asarray(weights[index].astype(mx.float32))

    return _routed(x, given["rhs_indices"], rows, w.shape[-1], mx.result_type(x, w))


def _quantized(stock: Any, x: mx.array, w: mx.array, *args: Any, **given: Any) -> mx.array:
    named = dict(zip(("scales", "biases"), args, strict=False)) | given
    known = {"scales", "biases", "group_size", "bits", "mode", "transpose", "rhs_indices", "sorted_indices"}
    named = {key: value for key, value in named.items() if value is not None}
    is_usual = len(args) <= 2 and known >= named.keys() >= {"group_size", "bits"}
    if not (is_usual and named.get("transpose", True) and w.ndim == 2 + ("rhs_indices" in named)):
        return stock(x, w, *args, **given)
    group_size, bits, mode = named["group_size"], named["bits"], named.get("mode", "affine")
    if mode != "affine":
        dtype, scales = x.dtype, named["scales"]

        def rows(index: Any) -> np.ndarray:
            return np.asarray(
                mx.dequantize(w[index], scales[index], None, group_size, bits, mode, dtype=mx.float32)
            )
    else:
        dtype = mx.result_type(x, named["scales"], named["biases"])
        parts = [
            np.asarray(part) for part in (w, *(named[key].astype(mx.float32) for key in ("scales", "biases")))
        ]

        def rows(index: Any) -> np.ndarray:
            chosen = [np.ascontiguousarray(part[index]) for part in parts]
            weights = np.empty((len(chosen[0]), w.shape[-1] * 32 // bits), np.float32)
            expand_packed(chosen, group_size, bits, weights)
            return weights

    if "rhs_indices" in named:
        return _routed(x, named["rhs_indices"], rows, w.shape[-2], dtype)
    flat = _as_rows(x)
    pieces = []
    for chunk in _chunks(len(w), flat.shape[1]):
        pieces.append(mx.array(flat @ rows(chunk).T).astype(dtype))
        mx.eval(pieces[-1])
    return mx.concatenate(pieces, axis=-1).reshape(*x.shape[:-1], -1)


def _routed(x: mx.array, indices: mx.array, rows: Rows, outputs: int, dtype: mx.Dtype) -> mx.array:
    """`[..., tokens, inputs]` and experts `[...]`, which broadcast, to `[..., tokens, outputs]`."""
    shape = np.broadcast_shapes(x.shape[:-1], (*indices.shape, 1))
    flat = _as_rows(x)
    places = np.broadcast_to(np.arange(len(flat)).reshape(x.shape[:-1]), shape).reshape(-1)
    experts = np.broadcast_to(np.asarray(indices)[..., None], shape).reshape(-1)
    product = np.empty((len(places), outputs), np.float32)
    for expert in np.unique(experts).tolist():
        chosen = np.flatnonzero(experts == expert)
        tokens = flat[places[chosen]]
        for chunk in _chunks(outputs, flat.shape[1]):
            product[chosen, chunk] = tokens @ rows((expert, chunk)).T
    return mx.array(product.reshape(*shape, -1)).astype(dtype)


def _as_rows(x: mx.array) -> np.ndarray:
    wide = x.astype(mx.float32)
    mx.eval(wide)
    return np.asarray(wide).reshape(-1, x.shape[-1])


def _chunks(outputs: int, inputs: int) -> Iterator[slice]:
    step = max(1, _CHUNK_ELEMENTS // inputs)
    return (slice(start, min(start + step, outputs)) for start in range(0, outputs, step))


def _sigmoid(stock: Any, x: mx.array, **rest: Any) -> mx.array:
    """A 16-bit sigmoid has 65,536 possible inputs. Looking up MLX's own results is ten times quicker."""
    if not (isinstance(x, mx.array) and x.dtype in _NARROW):
        return stock(x, **rest)
    codes = x.view(mx.uint16)
    mx.eval(codes)
    return mx.array(_every_result(stock, x.dtype).take(np.asarray(codes))).view(x.dtype)


@cache
def _every_result(function: Any, dtype: mx.Dtype) -> np.ndarray:
    return np.array(function(mx.arange(1 << 16).astype(mx.uint16).view(dtype)).view(mx.uint16))
