"""What each reader makes of a config.json. Two configs mean the same if every reading is the same."""

import copy
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.log import logger
from mlx_assay.models.registry import family_for, own_families
from mlx_assay.models.text.stock import build_stock_model
from mlx_assay.upstream.mlx_lm.definitions import definition, definition_name
from mlx_assay.verify.diagnose.config import Key

Reading = dict[Key, Any]
"""Each value by its path. A null is the same as no value."""

ROPE_KEYS = ("rope_scaling", "rope_parameters")
REFUSED: Reading = {("refused",): True}
_LARGEST_TABLE = 1 << 16


def read(reader: Callable[[Config], Config], config: Config) -> Reading:
    try:
        with warnings.catch_warnings(action="ignore"):
            values = reader(config)
    except (OSError, MemoryError):
        raise
    except Exception:  # Config classes and definitions raise anything, and refusing is one way to read.
        logger.debug("A reader refused a config:", exc_info=True)
        return REFUSED
    return dict(leaves(values))


def leaves(values: Config, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from leaves(_plain_rope(value) if key in ROPE_KEYS else value, (*path, str(key)))
        elif value is not None:
            yield (*path, str(key)), list(value) if isinstance(value, tuple) else value


def _plain_rope(rope: Config) -> Config:
    """The kind of scaling has two keys, and LongRoPE two names."""
    names = {str(rope[key]) for key in ("type", "rope_type") if rope.get(key)}
    kinds = sorted({"longrope" if name == "su" else name for name in names})
    return rope | {"type": None, "rope_type": None if kinds in ([], ["default"]) else kinds}


def by_transformers(config: Config) -> Config:
    from mlx_assay.upstream.transformers.classes import parsed_config
    from mlx_assay.upstream.transformers.readings import settings_read

    return settings_read(parsed_config(config))


def by_stock_runtime(runtime: str | None) -> Callable[[Config], Config]:
    """The arguments that the runtime's definition takes from a config, with its defaults."""
    return partial(_arguments, runtime)


def _arguments(runtime: str | None, config: Config) -> Config:
    if runtime is None:
        return {}
    if runtime == "mlx-vlm":
        from mlx_assay.upstream.mlx_vlm.models import open_definition

        return _fields(open_definition(config)[1])
    arguments = definition(config).ModelArgs.from_dict(copy.deepcopy(config))
    return _fields(arguments) | {"model_type": definition_name(config)}


def _fields(arguments: Any) -> Config:
    values = {
        key: _fields(value) if dataclasses.is_dataclass(value) else value
        for key, value in vars(arguments).items()
    }
    # A definition derives these where they are null.
    heads, hidden = values.get("num_attention_heads"), values.get("hidden_size")
    if type(heads) is type(hidden) is int:
        derived = {"head_dim": hidden // max(heads, 1), "num_key_value_heads": heads}
        values |= {key: value for key, value in derived.items() if values.get(key, value) is None}
    return values


def as_built(config: Config) -> Config:
    """The constants in the models that the config builds: windows, scales and RoPE's frequencies."""
    return _constants(family_for(config).build(copy.deepcopy(config)))


def as_built_by_mlx_lm(config: Config) -> Config:
    """The same, for a family of which we run a definition of our own."""
    is_second = config["model_type"] in own_families() and family_for(config).runtime == "mlx-lm"
    return _constants(build_stock_model(config)) if is_second else {}


def _constants(model: nn.Module) -> Config:
    found: Config = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            continue
        constants: Config = {"class": type(module).__name__}
        found[path] = constants
        for name, value in (vars(module) | dict(module)).items():
            # An array with a private name is no parameter: the definition computed it from the config.
            if isinstance(value, mx.array) and name.startswith("_") and value.size <= _LARGEST_TABLE:
                constants[name] = value.tolist()
            elif isinstance(value, int | float | str) and not re.search("model_type|dropout", name):
                constants[name] = value
    return found
