"""Activations by their names in transformers' configs."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu

_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "silu": nn.silu,
    "swish": nn.silu,
    "gelu": nn.gelu,
    "gelu_new": nn.gelu_approx,
    "gelu_fast": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "quick_gelu": nn.gelu_fast_approx,
    "relu": nn.relu,
    "relu2": nn.relu2,
}


def activation(name: str) -> Callable[[mx.array], mx.array]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"hidden_act is {name!r}, and must be one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def gated(name: str) -> Callable[[mx.array, mx.array], mx.array]:
    """The function `(gate, up) -> activation(gate) * up`."""
    activate = activation(name)
    return swiglu if activate is nn.silu else lambda gate, up: activate(gate) * up
