"""A Transform is one recorded change of a model's config, tensors or both."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.transforms.moves import Move, Weights

REPAIRED_FROM = "repaired_from"
"""The key under which a config with another `model_type` than its source's keeps what it replaced.

It is in config.json, since adapters and PyTorch need the way back in a folder that has no conversion.json.
"""


@dataclass(frozen=True)
class Transform:
    id: str
    """A stable name, such as "as-llama"."""
    words: str
    """The note for people."""
    settings: Config = field(default_factory=dict)
    """The config's keys that it sets."""
    dropped: tuple[str, ...] = ()
    """The config's keys that it removes."""
    moves: tuple[Move, ...] = ()
    needs: str = ""
    """The end of the name of a tensor without which it does not apply."""

    @property
    def retypes(self) -> bool:
        return "model_type" in self.settings

    def config(self, config: Config) -> Config:
        changed = {key: value for key, value in config.items() if key not in self.dropped} | self.settings
        if self.retypes:
            replaced = {key: old for key, old in config.items() if key not in changed or changed[key] != old}
            changed[REPAIRED_FROM] = {"replaced": replaced, "added": sorted(changed.keys() - config.keys())}
        return changed

    def shows_in(self, config: Config) -> bool:
        """Whether a folder with this config was written with it, if nothing records that."""
        if self.retypes:
            return config.get("model_type") == self.settings["model_type"]
        return any(config.get(key) == value for key, value in self.settings.items())

    def as_json(self) -> Config:
        moves = [{"kind": type(move).__name__.lower()} | _listed(asdict(move)) for move in self.moves]
        changes = {"settings": self.settings, "dropped": list(self.dropped), "moves": moves}
        return {"id": self.id, "words": self.words} | changes


def moved(weights: Weights, moves: Sequence[Move]) -> Weights:
    for move in moves:
        weights = move(weights)
    return weights


def undoing(moves: Sequence[Move]) -> tuple[Move, ...]:
    return tuple(move.inverse() for move in reversed(moves))


def original_config(config: Config) -> Config:
    """The config as it was before its `model_type` changed, if that did."""
    match config.get(REPAIRED_FROM):
        case None:
            return config
        case {"replaced": {"model_type": str()} as replaced, "added": list(added)}:
            return {key: config[key] for key in config if key not in (*added, REPAIRED_FROM)} | replaced
    raise InputError(f"{REPAIRED_FROM} in config.json is damaged. Convert the model again.")


def _listed(values: Config) -> Config:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
