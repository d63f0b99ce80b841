"""Read constants from another package's source. Importing mlx-lm's or transformers' takes seconds."""

import ast
import re
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

# Token ids belong to a tokenizer, and a default one may be another model's.
_NO_SETTING = re.compile(r"^_|^base_|_plan$|^keys_to_|^ignore_keys|^sub_configs|_token_id$|^has_no_defaults")


def package_folder(package: str) -> Path | None:
    spec = PathFinder.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def assigned_literals(statements: list[ast.stmt]) -> dict[str, Any]:
    """The value of each `name = literal` among these statements."""
    values = {}
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                with suppress(ValueError):
                    values[name] = ast.literal_eval(value)
    return values


@cache
def transformers_defaults(model_type: str) -> dict[str, Any]:
    """The plain defaults of a family's config class, with its `attribute_map`. Empty if it has no class."""
    config_class = parsed_config_class(model_type)
    values = assigned_literals(config_class.body) if config_class else {}
    return {key: value for key, value in values.items() if not _NO_SETTING.search(key)}


def config_class_mentions(model_type: str, key: str) -> bool:
    """Whether the code of a family's config class names this key in a string, as it does to read one."""
    config_class = parsed_config_class(model_type)
    nodes = ast.walk(config_class) if config_class else ()
    return any(isinstance(node, ast.Constant) and node.value == key for node in nodes)


@cache
def parsed_config_class(model_type: str) -> ast.ClassDef | None:
    package = package_folder("transformers")
    if package is None or not re.fullmatch(r"[\w-]{1,80}", model_type, re.ASCII):
        return None
    # A family whose folder has another name is listed with it, in lower case.
    listing = (package / "models/auto/auto_mappings.py").read_text(encoding="utf-8")
    special = re.search(rf'\("{model_type}", "([a-z0-9_]+)"\)', listing)
    folder = package / "models" / (special[1] if special else model_type.replace("-", "_"))
    for file in folder.glob("configuration_*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if (
                isinstance(node, ast.ClassDef)
                and assigned_literals(node.body).get("model_type") == model_type
            ):
                return node
    return None


def imposed_tokenizer_class(model_type: str, declared: str | None) -> str | None:
    """The class that AutoTokenizer takes for this family's sake, in place of the one that is declared."""
    package = package_folder("transformers")
    text = (package / "models/auto/tokenization_auto.py").read_text(encoding="utf-8") if package else ""
    name = re.escape(model_type)
    distrusts = re.search(rf'INCORRECT_HUB_TOKENIZER_CLASS: set\[str\] = {{[^}}]*"{name}"', text)
    listed = re.search(rf'\(\s*"{name}",\s*"(\w+)"', text)
    if not (listed or distrusts):
        return None
    declared = declared and declared.removesuffix("Fast")
    if not listed or listed[1].endswith("Backend"):
        return None if declared in ("PreTrainedTokenizer", "TokenizersBackend") else "PreTrainedTokenizerFast"
    return listed[1] if declared != listed[1] and (distrusts or not declared) else None
