"""Find mlx-lm's definition of a config, and the keys that it reads, from mlx-lm's source files.

Its table of names is in `mlx_lm.utils`, which takes seconds to import. Nothing but a definition's source
tells which of the keys that it accepts have an effect.
"""

import ast
import dataclasses
import importlib
import re
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from mlx_assay.errors import InputError
from mlx_assay.upstream.source_text import assigned_literals, package_folder

# transformers' names for the text halves of models that mlx-lm knows only whole.
TEXT_HALVES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
# A definition may be another's model with arguments of its own.
_DEFINES = re.compile(rb"\n(class Model\(|from \.\w+ import Model\b(?! as))")


def model_types() -> list[str]:
    aliases = _constants()["MODEL_REMAPPING"] | TEXT_HALVES
    return sorted({*_definitions(), *(alias for alias, name in aliases.items() if name in _definitions())})


def module_names() -> set[str]:
    """Every file in `mlx_lm.models`, shared layers included."""
    return {file.stem for file in _folder().glob("models/[!.]*.py")}


def definition_name(config: dict[str, Any]) -> str:
    model_type, architectures = config["model_type"], config.get("architectures")
    for (remapped, architecture), name in _constants()["MODEL_ARCHITECTURE_REMAPPING"].items():
        if remapped == model_type and isinstance(architectures, list) and architecture in architectures:
            return name
    return (_constants()["MODEL_REMAPPING"] | TEXT_HALVES).get(model_type, model_type)


def definition(config: dict[str, Any]) -> ModuleType:
    name = definition_name(config)
    try:
        return importlib.import_module(f"mlx_lm.models.{name}")
    # OLMo's definition exits when it misses a package.
    except (ImportError, SystemExit) as error:
        raise InputError(f"mlx-lm's {name} needs a package that is not installed. See its source.") from error


def arguments(config: dict[str, Any]) -> dict[str, dataclasses.Field]:
    """The keys that the definition takes from a config."""
    if definition_name(config) not in _definitions():
        return {}
    return {field.name: field for field in dataclasses.fields(definition(config).ModelArgs)}


def keys_used(config: dict[str, Any]) -> frozenset[str]:
    """The keys that its layers read. Many definitions take a key and then never look at it."""
    return _keys_used(definition_name(config))


@cache
def _keys_used(name: str) -> frozenset[str]:
    text = (_folder() / "models" / f"{name}.py").read_text(encoding="utf-8")
    keys = frozenset(re.findall(r'(?:args|config|cfg)(?:\.|,\s+")(\w+)', text))
    imports = (re.findall(r"\w+", line) for line in re.findall(r"^from \..*", text, re.MULTILINE))
    borrowed = {word for words in imports for word in words} & _definitions() - {name}
    return keys.union(*map(_keys_used, borrowed))


def _folder() -> Path:
    if (folder := package_folder("mlx_lm")) is None:
        raise InputError("mlx-lm is not installed. Install mlx-assay again, with its dependencies.")
    return folder


@cache
def _constants() -> dict[str, Any]:
    return assigned_literals(ast.parse((_folder() / "utils.py").read_bytes()).body)


@cache
def _definitions() -> frozenset[str]:
    files = (_folder() / "models").glob("[!.]*.py")
    return frozenset(file.stem for file in files if _DEFINES.search(file.read_bytes()))
