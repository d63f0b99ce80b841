"""Read constants from another package's source. Importing mlx-lm's or transformers' takes seconds."""

import ast
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any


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
