"""A run of a model's layers, and the tensors that go with it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError

OWN_TYPES = ("llama", "mistral", "phi3", "phimoe", "phi3_v")
# Each of these hands one array from layer to layer, and nothing else. A test runs every one in parts.
STOCK_TYPES = (
    *("deepseek_v2", "deepseek_v3", "gemma2", "gemma3_text", "glm4_moe", "gpt_oss", "granite"),
    *("granitemoe", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)


def layer_of(name: str) -> int | None:
    """The number of the decoder layer that holds a tensor."""
    found = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return int(found[1]) if found else None


def depth_of(config: Config) -> int:
    """The layers of a model that can be cut into parts."""
    if (model_type := config.get("model_type")) not in OWN_TYPES + STOCK_TYPES:
        known = ", ".join(sorted(OWN_TYPES + STOCK_TYPES))
        raise InputError(f"The type {model_type} cannot be cut into layer ranges. These can: {known}.")
    depth = config.get("num_hidden_layers")
    if type(depth) is not int or depth < 1:
        raise InputError(f"num_hidden_layers cannot be {depth!r}. Mend config.json.")
    return depth


def is_tied(names: Collection[str]) -> bool:
    return "lm_head.weight" not in names


@dataclass(frozen=True)
class LayerRange:
    layers: range
    depth: int
    """The layers of the whole model."""

    def __post_init__(self) -> None:
        layers = self.layers
        if not (
            isinstance(layers, range) and layers.step == 1 and 0 <= layers.start < layers.stop <= self.depth
        ):
            raise InputError(
                f"{layers!r} is not a run of this model's layers. Give one within {range(self.depth)}."
            )

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.depth

    def holds(self, name: str, tied: bool) -> bool:
        if (layer := layer_of(name)) is not None:
            return layer in self.layers
        if name.startswith("model.embed_tokens."):
            return self.is_first or (tied and self.is_last)
        return self.is_first if name.startswith("model.vision_embed_tokens.") else self.is_last

    def __str__(self) -> str:
        return f"layers {self.layers[0]} to {self.layers[-1]}"
