"""Quantized layers as float32 ones. The expansion is exact, and on a CPU many times faster to run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map, tree_map_with_path
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mlx_assay.devices.mlx_checks import checks_to_run
from mlx_assay.devices.mlx_gpu import choose_device
from mlx_assay.kernels import expand_packed, multiply_packed

# Past this many tokens, expanding the weights for the BLAS beats our own kernel.
_FEW_TOKENS = 12
_EXPANDED_ELEMENTS = 1 << 20
_logits_are_unused = ContextVar("logits_are_unused", default=False)


def expand_to_float32(module: nn.Module) -> nn.Module:
    """Cast a model, or any part of one, to float32 and replace its quantized layers. Nothing is evaluated.

    The module is changed in place, unless it is itself a quantized layer: use the result.
    """
    module.set_dtype(mx.float32)
    if "scales" in module:
        return _float_layer(module)
    module.update_modules(tree_map(_float_layer, module.leaf_modules(), is_leaf=nn.Module.is_module))
    return module


def expanded_weight(layer: nn.Module, rows: mx.array | slice = slice(None)) -> mx.array:
    """Some rows, or some experts, of a quantized layer's weight in float32."""
    scales, biases = layer.scales[rows], layer.get("biases")
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases[rows].astype(mx.float32)
    return mx.dequantize(
        layer.weight[rows], scales, biases, layer.group_size, layer.bits, layer.mode, dtype=mx.float32
    )


def _float_layer(layer: nn.Module) -> nn.Module:
    """Rarer kinds of quantized layer are kept. With float32 scales they are as exact, only slower."""
    if isinstance(layer, nn.QuantizedLinear):
        expanded = nn.Linear(1, 1, bias=False)
    elif isinstance(layer, nn.QuantizedEmbedding):
        expanded = nn.Embedding(1, 1)
    # mlx-vlm has a copy of this class.
    elif type(layer).__name__ == "QuantizedSwitchLinear" and layer.get("global_scale") is None:
        expanded = SwitchLinear(1, 1, 1, bias=False)
    else:
        return layer
    expanded.weight = expanded_weight(layer)
    if "bias" in layer:
        expanded.bias = layer.bias
    expanded.train(layer.training)
    return expanded


def tune_for_device(model: nn.Module) -> nn.Module:
    """On a CPU, run a model in float32 with the layers below. They evaluate at once and have no gradient.

    A GPU is first checked on this model's kinds of layer. If it fails, MLX uses the CPU from then on.
    """
    choose_device(lambda: checks_to_run(model))
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)
        model.update_modules(tree_map_with_path(_tuned, model.leaf_modules(), is_leaf=nn.Module.is_module))
    return model


@contextmanager
def without_head() -> Iterator[None]:
    """For calls whose logits are dropped. MLX never computes those, but the layers below would."""
    token = _logits_are_unused.set(True)
    try:
        yield
    finally:
        _logits_are_unused.reset(token)


def packed_product(x: mx.array, layer: nn.Module) -> mx.array:
    """`[..., inputs]` times an affine layer's transposed weight, whose scales are float32."""
    product = _product(_rows(x), layer, ())
    return mx.array(product.reshape(*x.shape[:-1], -1))


class _Linear(nn.QuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        return packed_product(x, self) + self.bias if "bias" in self else packed_product(x, self)


class _OutputLayer(_Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return _no_logits(x, self) if _logits_are_unused.get() else super().__call__(x)


class _Embedding(nn.QuantizedEmbedding):
    def as_linear(self, x: mx.array) -> mx.array:
        return _no_logits(x, self) if _logits_are_unused.get() else packed_product(x, self)


def _no_logits(x: mx.array, head: nn.Module) -> mx.array:
    return mx.zeros((*x.shape[:-1], len(head.weight)))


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


def _tuned(path: str, layer: nn.Module) -> nn.Module:
    if type(layer) in _TUNED and layer.mode == "affine":
        layer.__class__ = _TUNED[type(layer)]
    if type(layer) is _Linear and path.rpartition(".")[2] == "lm_head":
        layer.__class__ = _OutputLayer
    return layer if type(layer) in (*_TUNED.values(), _OutputLayer) else expand_to_float32(layer)


def _rows(x: mx.array) -> np.ndarray:
    return np.ascontiguousarray(x.astype(mx.float32)).reshape(-1, x.shape[-1])


def _product(x: np.ndarray, layer: nn.Module, expert: int | tuple[()]) -> np.ndarray:
    """`[tokens, inputs]` to `[tokens, outputs]`."""
    parts = [np.ascontiguousarray(np.asarray(layer[name])[expert]) for name in ("weight", "scales", "biases")]
    (tokens, inputs), outputs = x.shape, len(parts[0])
    if tokens <= _FEW_TOKENS:
        return multiply_packed(parts, layer.group_size, layer.bits, x)
    product = np.empty((outputs, tokens), np.float32)
    step = max(1, _EXPANDED_ELEMENTS // inputs)
    for start in range(0, outputs, step):
        packed, scales, biases = (part[start : start + step] for part in parts)
        weights = np.empty((len(packed), inputs), np.float32)
        expand_packed((packed, scales, biases), layer.group_size, layer.bits, weights)
        np.matmul(weights, x.T, out=product[start : start + step])
    return product.T
