"""Which models can be cut into layer ranges, which tensors a range holds, and a part's part.json."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.text import check_format
from mlx_assay.errors import InputError
from mlx_assay.models.fixes import fixes_for, types_with_fixes
from mlx_assay.models.registry import own_families

PART_FILE = "part.json"
PART_FOLDERS = "part-*-of-*"
FORMAT = 1


def layer_of(name: str) -> int | None:
    """The number of the decoder layer that holds a tensor."""
    found = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return int(found[1]) if found else None


def splittable_types() -> list[str]:
    return sorted(filter(_splits, {*own_families(), *types_with_fixes()}))


def _splits(model_type: str) -> bool:
    return (own_families().get(model_type) or fixes_for(model_type)).splits


def depth_of(config: Config) -> int:
    """The number of layers. A model that cannot be cut into parts is refused."""
    model_type = config.get("model_type")
    if not _splits(str(model_type)):
        known = ", ".join(splittable_types())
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
        if name.startswith(("model.embed_tokens.", "model.word_embeddings.")):
            return self.is_first or (tied and self.is_last)
        return self.is_first if name.startswith("model.vision_embed_tokens.") else self.is_last

    def __str__(self) -> str:
        return f"layers {self.layers[0]} to {self.layers[-1]}"


@dataclass(frozen=True)
class PartFile:
    part: int
    """Counted from 1, so that rank 0 runs part 1."""
    parts: int
    start: int
    stop: int
    """It holds layers `[start, stop)`."""
    model: dict[str, str]
    """What tells the whole model from any other."""

    def as_json(self) -> Config:
        return {"format": FORMAT, **asdict(self)}


def part_name(part: int, parts: int) -> str:
    return f"part-{part:0{len(str(parts))}d}-of-{parts}"


def read_part_file(checkpoint: Checkpoint) -> PartFile | None:
    """None for a whole model."""
    if PART_FILE not in checkpoint.source.files:
        return None
    where, values = f"{checkpoint.source.id}/{PART_FILE}", checkpoint.json(PART_FILE)
    check_format(values.get("format"), FORMAT, where)
    match values:
        case {
            "part": int(part),
            "parts": int(parts),
            "start": int(start),
            "stop": int(stop),
            "model": dict(model),
        }:
            return PartFile(part, parts, start, stop, model)
    raise InputError(f"{where} is damaged. Copy the part again, or split the model again.")
