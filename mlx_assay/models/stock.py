"""Families that run on mlx-lm's own definitions."""

import ast
import difflib
import importlib
import math
from functools import cache
from pathlib import Path
from typing import Any

import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.family import Family
from mlx_assay.models.literals import assigned_literals, package_folder

_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}


def stock_family(config: Config) -> Family:
    model_type = config["model_type"]
    if _definition_name(config) not in _definitions():
        nearest = difflib.get_close_matches(model_type.lower(), [*_definitions(), *_aliases()], cutoff=0.4)
        hint = f"The nearest supported ones are {', '.join(nearest)}." if nearest else "Try a newer mlx-lm."
        raise InputError(f"MLX has no definition of the model_type {model_type!r}. {hint}")
    return Family((model_type,), build_stock_model)


def build_stock_model(config: Config) -> nn.Module:
    definition = importlib.import_module(f"mlx_lm.models.{_definition_name(config)}")
    return definition.Model(definition.ModelArgs.from_dict(_untagged(config)))


def _definition_name(config: Config) -> str:
    model_type = config["model_type"]
    for (remapped, architecture), name in _mlx_lm_constants()["MODEL_ARCHITECTURE_REMAPPING"].items():
        if remapped == model_type and architecture in (config.get("architectures") or ()):
            return name
    return _aliases().get(model_type, model_type)


def _aliases() -> dict[str, str]:
    return _mlx_lm_constants()["MODEL_REMAPPING"]


def _mlx_lm_folder() -> Path:
    if (folder := package_folder("mlx_lm")) is None:
        raise InputError("mlx-lm is not installed. Install mlx-assay again, with its dependencies.")
    return folder


@cache
def _mlx_lm_constants() -> dict[str, Any]:
    return assigned_literals(ast.parse((_mlx_lm_folder() / "utils.py").read_bytes()).body)


@cache
def _definitions() -> frozenset[str]:
    files = (_mlx_lm_folder() / "models").glob("*.py")
    return frozenset(file.stem for file in files if b"\nclass Model(" in file.read_bytes())


def _untagged(value: Any) -> Any:
    """A copy, since some definitions edit their config, with transformers' spelling of infinity decoded."""
    if isinstance(value, list):
        return [_untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return _TAGGED_FLOATS[value["__float__"]]
    return {key: _untagged(item) for key, item in value.items()}
