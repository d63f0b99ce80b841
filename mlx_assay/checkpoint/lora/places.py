"""Find where an adapter's modules are in a model.

One module has up to three names: transformers' in memory, the checkpoint's on disk, and MLX's. They differ
in their wrappers, in a few synonyms, and in whether experts are stacked.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlx_assay.errors import InputError

HEAD = "lm_head.weight"

_WRAPPERS = {"model", "language_model", "text_model", "vision_model", "transformer", "layer"}
_SYNONYMS = {
    **{"block_sparse_moe": "mlp", "router": "gate", "embed_out": "lm_head"},
    **{"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
}
# Granite's names for stacked experts, and the projections that each expert's rows hold.
_STACKED = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


class Place(NamedTuple):
    """A run of a tensor's elements: all of it, or one expert's."""

    tensor: str
    start: int
    shape: tuple[int, ...]


def common_name(name: str) -> str:
    return ".".join(_SYNONYMS.get(part, part) for part in name.split(".") if part not in _WRAPPERS)


class Places:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._by_name: dict[str, list[Place]] = defaultdict(list)
        for tensor, shape in shapes.items():
            for name, place in _places(tensor, shape):
                self._by_name[common_name(name)].append(place)

    def get(self, name: str) -> Place | None:
        found = self._by_name.get(common_name(name), [])
        if len(found) > 1:
            found = [place for place in found if place.tensor == name]
        return found[0] if found else None

    def require(self, name: str, shape: tuple[int, ...]) -> Place:
        advice = "Check that it was trained on this model."
        if (place := self.get(name)) is None:
            experts = re.fullmatch(r"(.+\.experts)\.\d+\..+", name)
            if experts and any(self.get(f"{experts[1]}.down_proj{end}") for end in ("", ".weight")):
                advice = "This family's way of stacking experts takes no adapter. Merge it in PEFT."
            raise InputError(f"The model has no place for the adapter's {name}. {advice}")
        if place.shape != shape:
            raise InputError(
                f"The adapter's {name} has the shape {list(shape)}, "
                f"and the model's {list(place.shape)}. {advice}"
            )
        return place


def _places(tensor: str, shape: tuple[int, ...]) -> Iterator[tuple[str, Place]]:
    yield tensor, Place(tensor, 0, shape)
    stacked = re.fullmatch(r"(.+)\.(?:switch_mlp\.(\w+)|(input_linear|output_linear))\.weight", tensor)
    if not stacked or len(shape) != 3 or not math.prod(shape):
        return
    projections = (stacked[2],) if stacked[2] else _STACKED[stacked[3]]
    one = (shape[1] // len(projections), shape[2])
    for expert in range(shape[0]):
        for index, projection in enumerate(projections):
            start = (expert * len(projections) + index) * math.prod(one)
            yield f"{stacked[1]}.experts.{expert}.{projection}.weight", Place(tensor, start, one)
