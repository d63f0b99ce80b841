"""Quantized layers that are fast on a CPU, where MLX's own products are not. Their weights stay packed."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.switch_layers import QuantizedSwitchLinear

from mlx_assay.models import _packed
from mlx_assay.models.expand import expand_to_float32

# Past this many tokens, expanding rows once for the BLAS beats unpacking them for each token.
_FEW_TOKENS = 6
_EXPANDED_ELEMENTS = 1 << 20


def tune_for_device(model: nn.Module) -> nn.Module:
    """On a CPU, run a model in float32 with the layers below. They evaluate at once and have no gradient."""
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)
        model.update_modules(tree_map(_tuned, model.leaf_modules(), is_leaf=nn.Module.is_module))
    return model


def packed_product(x: mx.array, layer: nn.Module) -> mx.array:
    """`[..., inputs]` times an affine layer's transposed weight, whose scales are float32."""
    product = _product(_rows(x), layer, ())
    return mx.array(product.reshape(*x.shape[:-1], -1))


class _Linear(nn.QuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        return packed_product(x, self) + self.bias if "bias" in self else packed_product(x, self)


class _Embedding(nn.QuantizedEmbedding):
    def as_linear(self, x: mx.array) -> mx.array:
        return packed_product(x, self)


class _Experts(QuantizedSwitchLinear):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        """`[..., 1, inputs]` and each row's expert `[...]`, which broadcast, to `[..., 1, outputs]`."""
        shape = np.broadcast_shapes(x.shape[:-1], (*indices.shape, 1))
        rows = _rows(mx.broadcast_to(x, (*shape, x.shape[-1])))
        experts = np.broadcast_to(np.asarray(indices)[..., None], shape).reshape(-1)
        product = np.empty((len(rows), self.weight.shape[1]), np.float32)
        for expert in np.unique(experts):
            routed = experts == expert
            product[routed] = _product(rows[routed], self, expert)
        result = mx.array(product.reshape(*shape, -1))
        return result + self.bias[indices][..., None, :] if "bias" in self else result


_TUNED = {nn.QuantizedLinear: _Linear, nn.QuantizedEmbedding: _Embedding, QuantizedSwitchLinear: _Experts}


def _tuned(layer: nn.Module) -> nn.Module:
    if type(layer) in _TUNED and layer.mode == "affine":
        layer.__class__ = _TUNED[type(layer)]
    return layer if type(layer) in _TUNED.values() else expand_to_float32(layer)


def _rows(x: mx.array) -> np.ndarray:
    return np.ascontiguousarray(x.astype(mx.float32)).reshape(-1, x.shape[-1])


def _product(x: np.ndarray, layer: nn.Module, expert: int | tuple[()]) -> np.ndarray:
    """`[tokens, inputs]` to `[tokens, outputs]`."""
    parts = [np.ascontiguousarray(np.asarray(layer[name])[expert]) for name in ("weight", "scales", "biases")]
    (tokens, inputs), outputs = x.shape, len(parts[0])
    product = np.empty((outputs, tokens), np.float32)
    if tokens <= _FEW_TOKENS:
        _packed.apply(parts[0], parts[1], parts[2], layer.group_size, layer.bits, inputs, product, x)
        return product.T
    step = max(1, _EXPANDED_ELEMENTS // inputs)
    for start in range(0, outputs, step):
        packed, scales, biases = (part[start : start + step] for part in parts)
        weights = np.empty((len(packed), inputs), np.float32)
        _packed.apply(packed, scales, biases, layer.group_size, layer.bits, inputs, weights)
        np.matmul(weights, x.T, out=product[start : start + step])
    return product.T
