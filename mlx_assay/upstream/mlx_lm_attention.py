"""Replace the attention function in the modules that define an mlx-lm or mlx-vlm model.

mlx-lm's own hook for a quantized cache is a `bits` attribute. It allows one width and no tokens in floats,
which is too little for our caches. Each model file imports `scaled_dot_product_attention` by name, so that
name is rebound in each file.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

_NAME = "scaled_dot_product_attention"
_HOMES = ("mlx_lm.models.base", "mlx_vlm.models.base")
# The stock function's parameters after the queries, keys and values.
_PARAMETERS = ("cache", "scale", "mask", "sinks")


def patch_attention(model: nn.Module, key_type: type, attend: Callable[..., mx.array]) -> None:
    """Send attention to `attend` when the keys are a `key_type`. Any other call stays the stock one."""
    for module in {cls.__module__ for layer in model.modules() for cls in type(layer).__mro__}:
        names = vars(sys.modules[module]) if module in sys.modules else {}
        if getattr(names.get(_NAME), "__module__", None) in _HOMES:
            names[_NAME] = _PatchedAttention(names[_NAME], key_type, attend)


@dataclass(frozen=True)
class _PatchedAttention:
    stock: Callable[..., mx.array]
    key_type: type
    attend: Callable[..., mx.array]

    def __call__(self, queries: mx.array, keys: Any, values: Any, *more: Any, **named: Any) -> mx.array:
        if not isinstance(keys, self.key_type):
            return self.stock(queries, keys, values, *more, **named)
        named |= dict(zip(_PARAMETERS, more, strict=False))
        named.pop("cache", None)
        return self.attend(queries, keys, values, **named)
