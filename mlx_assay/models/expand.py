"""Quantized layers as float32 ones. The expansion is exact, and on a CPU many times faster to run."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.switch_layers import SwitchLinear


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
