"""Find the config values that explain a fault, by putting the source's back."""

import json
from collections.abc import Callable, Iterator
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
_ABSENT = object()
_SHOWN_CHARACTERS, _SHOWN_KEYS = 100, 4


class ConfigCause(NamedTuple):
    keys: list[Key]
    sentence: str

    def __str__(self) -> str:
        return self.sentence

    def involves(self, part: str) -> bool:
        """Whether the name of one of the keys contains `part`."""
        return any(part in name for key in self.keys for name in key)


def differing_keys(folder: Config, source: Config, path: Key = ()) -> Iterator[Key]:
    for key in source | folder:
        ours, theirs = folder.get(key, _ABSENT), source.get(key, _ABSENT)
        if isinstance(ours, dict) and isinstance(theirs, dict) and key not in _NO_ARITHMETIC:
            yield from differing_keys(ours, theirs, (*path, key))
        elif ours != theirs and key not in _NO_ARITHMETIC:
            yield (*path, key)


def config_cause(pair: ModelPair, is_mended: Callable[[Config], bool]) -> ConfigCause | None:
    """Name the fewest config values that mend the folder when restored. None if restoring all does not."""
    folder, source = pair.folder.config, pair.source.config

    def mends(keys: list[Key]) -> bool:
        config = folder
        for key in keys:
            config = _with(config, key, _at(source, key))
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
    values = [
        f"{'.'.join(key)} is {_shown(_at(folder, key))} and should be {_shown(_at(source, key))}"
        for key in keys
    ]
    more = f"; and {len(keys) - _SHOWN_KEYS} more" if len(keys) > _SHOWN_KEYS else ""
    return ConfigCause(keys, f"In config.json, {'; '.join(values[:_SHOWN_KEYS])}{more}.")


def _at(config: Any, key: Key) -> Any:
    for name in key:
        config = config.get(name, _ABSENT)
    return config


def _with(config: Config, key: Key, value: Any) -> Config:
    changed = config | {key[0]: _with(config[key[0]], key[1:], value) if key[1:] else value}
    return {name: item for name, item in changed.items() if item is not _ABSENT}


def _shown(value: Any) -> str:
    text = "absent" if value is _ABSENT else json.dumps(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
