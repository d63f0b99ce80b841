"""Have PEFT change a base weight as it does in loading a PiSSA or OLoRA adapter.

It does so as it wraps a layer, when our reference holds no weights yet. So the adapter is loaded as plain
LoRA, and this calls the layer's own initialization once its block is there.
"""

from typing import Any

_NAME = "default"


def take_out_start(layer: Any, start: str) -> None:
    """Only the base weight changes. Initializing would also overwrite the trained factors."""
    factors = [side[_NAME].weight for side in (layer.lora_A, layer.lora_B)]
    trained = [factor.data for factor in factors]
    if start == "olora":
        layer.olora_init(_NAME)
    else:
        layer.pissa_init(_NAME, start)
    for factor, values in zip(factors, trained, strict=True):
        factor.data = values
