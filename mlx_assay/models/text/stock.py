"""The Family of a model that mlx-lm defines, and the deviations that any such definition may have.

The general deviations are found by comparing the config's keys with those that the definition reads.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.decoder_config import longrope_sets, yarn_deviations
from mlx_assay.models.family import Deviation, Family, UnknownFamily
from mlx_assay.models.fixes import fixes_for, scaling_kind, sliding_window
from mlx_assay.models.text.config import stock_config
from mlx_assay.transforms.retype import OTHER_YARN
from mlx_assay.transforms.transform import REPAIRED_FROM
from mlx_assay.upstream.mlx_lm.definitions import definition, definition_name, keys_used, model_types
from mlx_assay.upstream.source_text import transformers_defaults

_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
# A definition that reads any key of a set is taken to honour that setting.
_WINDOW_KEYS = {"sliding_window", "sliding_window_size"}
_SCALING_KEYS = {"rope_scaling", "rope_parameters"}
_THETA_KEYS = {"attn_config", "rope_theta", "rope_parameters", "rotary_emb_base"}
_PARTIAL_KEYS = {"partial_rotary_factor", "rope_parameters", "rotary_dim", "rotary_pct"}


def text_family(config: Config) -> Family:
    if definition_name(config) not in model_types():
        raise UnknownFamily(config["model_type"])
    fixes = fixes_for(config["model_type"])
    if refusal := fixes.refusal(config):
        raise InputError(refusal)
    return Family(
        (config["model_type"],),
        build_stock_model,
        stock_config,
        stock_differences=_deviations,
        splits=fixes.splits,
    )


def build_stock_model(config: Config) -> nn.Module:
    module = definition(config)
    return module.Model(module.ModelArgs.from_dict(_untagged(config)))


def _untagged(value: Any) -> Any:
    """A copy, since some definitions edit their config, with transformers' spelling of infinity decoded."""
    if isinstance(value, list):
        return [_untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return _TAGGED_FLOATS[value["__float__"]]
    return {key: _untagged(item) for key, item in value.items()}


def _deviations(config: Config) -> Iterator[Deviation]:
    """Some show only in long texts, which a comparison may never reach."""
    if "text_config" in config:
        return
    fixes, defaults = fixes_for(config["model_type"]), transformers_defaults(config["model_type"])
    own = [found for found in fixes.deviations(defaults | config) if found.runtime == "mlx-lm"]
    general = _ignored_settings(config, defaults, fixes.only_scaling)
    for found in (*own, *(found for found in general if found.id not in fixes.overrides)):
        yield replace(found, repair=fixes.repair(defaults | config)) if found.id in fixes.mends else found


def _ignored_settings(config: Config, defaults: Config, only_scaling: str | None) -> Iterator[Deviation]:
    used = keys_used(config)
    if "rope_parameters" in defaults and not used & _THETA_KEYS and config.get("rope_theta", 1e4) != 1e4:
        yield Deviation("rope-theta", "mlx-lm", "ignores rope_theta, and takes 10,000")
    if "sliding_window" in defaults and not used & _WINDOW_KEYS:
        yield from sliding_window(defaults | config)
    scaling = config.get("rope_scaling") or (config.get("rope_parameters") or {}).get("full_attention")
    if isinstance(scaling, dict) and ("rope_parameters" in defaults or REPAIRED_FROM in config):
        kind = scaling_kind({"rope_scaling": scaling})
        if kind != "default" and not (used & _SCALING_KEYS and only_scaling in (None, kind)):
            yield Deviation("rope-scaling", "mlx-lm", f"ignores this model's {kind} RoPE scaling")
        elif kind == "longrope":
            yield from longrope_sets(config | {"rope_scaling": scaling})
        elif kind in ("yarn", OTHER_YARN):
            yield from yarn_deviations(config, scaling)
    if config.get("partial_rotary_factor") not in (None, 1) and not used & _PARTIAL_KEYS:
        yield Deviation("partial-rotary", "mlx-lm", "ignores partial_rotary_factor, and takes 1")
    for key in ("hidden_act", "hidden_activation", "activation_function"):
        usual = defaults.get(key)
        if usual and key not in used and config.get(key) not in (None, usual):
            yield Deviation("activation", "mlx-lm", f"runs {usual} in place of this model's {config[key]}")
