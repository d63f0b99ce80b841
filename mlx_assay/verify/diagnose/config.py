"""Find the config values that explain a fault, by putting the source's back."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mlx_assay.checkpoint import Config
from mlx_assay.log import logger
from mlx_assay.verify.harness.definition import DefinitionError
from mlx_assay.verify.harness.pair import ModelPair

Key = tuple[str, ...]

_NO_ARITHMETIC = (
    *("quantization", "quantization_config", "dtype", "torch_dtype"),
    *("transformers_version", "_name_or_path"),
)
ABSENT = object()
_SHOWN_CHARACTERS, _SHOWN_KEYS = 100, 4


class ConfigCause(NamedTuple):
    keys: list[Key]
    sentence: str

    def __str__(self) -> str:
        return self.sentence

    def involves(self, part: str) -> bool:
        """Whether the name of one of the keys contains `part`."""
        return any(part in name for key in self.keys for name in key)


def differing_keys(folder: Config, source: Config) -> Iterator[Key]:
    """The keys of two model configs that differ, but for those that change no arithmetic."""
    return (key for key in differences(folder, source) if set(key).isdisjoint(_NO_ARITHMETIC))


def differences(folder: Config, source: Config, path: Key = ()) -> Iterator[Key]:
    """Every key that was changed, added or removed, at any depth."""
    for key in source | folder:
        ours, theirs = folder.get(key, ABSENT), source.get(key, ABSENT)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from differences(ours, theirs, (*path, key))
        elif ours != theirs:
            yield (*path, key)


def config_cause(pair: ModelPair, is_mended: Callable[[Config], bool]) -> ConfigCause | None:
    """Name the fewest config values that mend the folder when restored. None if restoring all does not."""
    return fewest_keys(pair.folder.config, pair.source.config, is_mended)


def fewest_keys(folder: Config, source: Config, is_mended: Callable[[Config], bool]) -> ConfigCause | None:
    def mends(keys: list[Key]) -> bool:
        config = folder
        for key in keys:
            config = _with(config, key, value_at(source, key))
        try:
            return bool(keys) and is_mended(config)
        except DefinitionError:
            logger.debug("The model raised with %s restored:", keys, exc_info=True)
            return False

    def needed(candidates: list[Key], restored: list[Key]) -> list[Key]:
        """Bisect, since each try is a pass through the model. `restored` alone does not mend the folder."""
        if len(candidates) == 1:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        of_second = [] if mends(restored + first) else needed(second, restored + first)
        of_first = [] if of_second and mends(restored + of_second) else needed(first, restored + of_second)
        return of_first + of_second

    keys = list(differing_keys(folder, source))
    if not mends(keys):
        return None
    keys = needed(keys, [])
    return ConfigCause(keys, described("config.json", keys, folder, source))


def described(file: str, keys: Sequence[Key], folder: Config, source: Config) -> str:
    """A sentence that gives the first of these keys with both of their values."""
    values = [
        f"{'.'.join(key)[:_SHOWN_CHARACTERS]} is {_shown(value_at(folder, key))} "
        f"and should be {_shown(value_at(source, key))}"
        for key in keys[:_SHOWN_KEYS]
    ]
    more = f"; and {len(keys) - _SHOWN_KEYS} more" if len(keys) > _SHOWN_KEYS else ""
    is_nested = ("rope_theta",) in keys and "rope_theta" not in folder and folder.get("rope_parameters")
    hint = " mlx-lm reads rope_theta at the top level, and not in rope_parameters." if is_nested else ""
    return f"In {file}, {'; '.join(values)}{more}.{hint}"


def value_at(config: Any, key: Key) -> Any:
    for name in key:
        config = config.get(name, ABSENT) if isinstance(config, dict) else ABSENT
    return config


def _with(config: Config, key: Key, value: Any) -> Config:
    changed = config | {key[0]: _with(config[key[0]], key[1:], value) if key[1:] else value}
    return {name: item for name, item in changed.items() if item is not ABSENT}


def _shown(value: Any) -> str:
    text = "absent" if value is ABSENT else json.dumps(value, default=str)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
