"""Facts about a family that only transformers' source holds. It is read, since importing it takes seconds."""

import ast
import re
from functools import cache
from pathlib import Path
from typing import Any

from mlx_assay.upstream.source_text import package_folder, parsed_config_class

_WRAPPERS = {"model", "vision_model", "language_model"}
_SIMPLE_TYPES = {"int", "float", "bool", "str", "None", "list", "tuple", "dict"}


def core_name(name: str) -> str:
    """A tensor's name without the levels that versions of transformers add and remove."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_defined(model_type: object) -> bool:
    return isinstance(model_type, str) and parsed_config_class(model_type) is not None


@cache
def field_types(model_type: str) -> dict[str, frozenset[str]]:
    """The types that a config class takes for each key, where it checks them and they are JSON's."""
    config_class = parsed_config_class(model_type)
    if config_class is None or not any("strict" in ast.unparse(node) for node in config_class.decorator_list):
        return {}
    found = {}
    for node in config_class.body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            names = frozenset(_alternatives(node.annotation))
            if names <= _SIMPLE_TYPES:
                found[node.target.id] = names
    return found


def _alternatives(annotation: ast.expr) -> list[str]:
    if isinstance(annotation, ast.BinOp):
        return _alternatives(annotation.left) + _alternatives(annotation.right)
    return [ast.unparse(annotation).partition("[")[0]]


@cache
def config_code(model_type: str) -> str:
    """The methods of a family's config class."""
    config_class = parsed_config_class(model_type)
    body = config_class.body if config_class else []
    return "\n".join(ast.unparse(node) for node in body if isinstance(node, ast.FunctionDef))


def is_conv1d(config: dict[str, Any], module: str) -> bool:
    """Whether a module is GPT-2's `Conv1D`: a Linear whose weight is `[inputs, outputs]`."""
    return module.rpartition(".")[2].startswith("c_") and _uses_conv1d(str(config.get("model_type")))


@cache
def _uses_conv1d(model_type: str) -> bool:
    if not is_defined(model_type):
        return False
    files = _models().glob(f"{model_type.replace('-', '_')}/modeling_*.py")
    return any(b"= Conv1D(" in file.read_bytes() for file in files)


def default_mrope_section(model_type: str) -> list[int] | None:
    """How a family shares RoPE's frequencies among time, height and width. Only its model's code says."""
    files = _models().glob(f"{model_type}/modeling_*.py") if is_defined(model_type) else ()
    found = (re.search(r'get\("mrope_section", (\[[\d, ]+\])\)', file.read_text("utf-8")) for file in files)
    return next((ast.literal_eval(match[1]) for match in found if match), None)


def type_of_class(name: str) -> str | None:
    """The `model_type` of a model class such as `LlamaForCausalLM`."""
    found = re.findall(rf'\("([\w-]+)", "{re.escape(name)}"\)', _auto_classes())
    # Several types may share a class, which is named after one of them.
    return max(found, key=lambda each: name.lower().startswith(re.sub("[_-]", "", each)), default=None)


def is_causal_model(model_type: str) -> bool:
    return re.search(rf'\("{re.escape(model_type)}", "\w+ForCausalLM"\)', _auto_classes()) is not None


@cache
def _auto_classes() -> str:
    return (_models() / "auto/modeling_auto.py").read_text(encoding="utf-8")


def _models() -> Path:
    return (package_folder("transformers") or Path()) / "models"
