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
    package = package_folder("transformers")
    if package is None or not re.fullmatch(r"[\w-]{1,80}", model_type, re.ASCII):
        return {}
    # A family whose folder has another name is listed with it, in lower case.
    listing = (package / "models/auto/auto_mappings.py").read_text(encoding="utf-8")
    special = re.search(rf'\("{model_type}", "([a-z0-9_]+)"\)', listing)
    folder = package / "models" / (special[1] if special else model_type.replace("-", "_"))
    for file in folder.glob("configuration_*.py"):
        for statement in ast.parse(file.read_bytes()).body:
            values = assigned_literals(statement.body) if isinstance(statement, ast.ClassDef) else {}
            if values.get("model_type") == model_type:
                return {key: value for key, value in values.items() if not _NO_SETTING.search(key)}
    return {}
