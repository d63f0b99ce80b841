"""Families that run on mlx-lm's own definitions."""

import math
from typing import Any

import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.family import Family
from mlx_assay.models.stock.differences import differences
from mlx_assay.models.stock.spellings import stock_config
from mlx_assay.upstream.mlx_lm_definitions import definition, require_definition

_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}


def stock_family(config: Config) -> Family:
    from mlx_assay.models.vision.stock import vision_family

    if family := vision_family(config):
        return family
    require_definition(config)
    if config["model_type"] == "olmo":
        raise InputError("mlx-lm's olmo reads AI2's own layout, through AI2's package. Use OLMo 2 or later.")
    if config["model_type"] == "llama4_text" and config.get("num_local_experts"):
        raise InputError("mlx-lm's llama4_text has no experts. Convert the whole llama4 model instead.")
    if config["model_type"] == "bitnet" and not config.get("quantization_config"):
        raise InputError("mlx-lm's bitnet takes packed ternary weights only. Convert the packed release.")
    return Family((config["model_type"],), build_stock_model, stock_config, stock_differences=differences)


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
