"""`recipe.toml`, which makes a folder again. It is written without pydantic, which is slow to load."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import tomli_w

from mlx_assay.convert.options import Options

RECIPE = "recipe.toml"
RECIPE_FORMAT = 1


def write_recipe(folder: Path, source: str, revision: str | None, options: Options) -> None:
    (folder / RECIPE).write_text(tomli_w.dumps(recipe_of(source, revision, options)), encoding="utf-8")


def recipe_of(source: str, revision: str | None, options: Options) -> dict[str, Any]:
    """One variant, with the options that differ from their defaults."""
    variant = {
        field.name: value
        for field in fields(options)
        if (value := getattr(options, field.name)) != field.default
    }
    pinned = {"revision": revision} if revision else {}
    return {"format": RECIPE_FORMAT, "source": source, **pinned, "variants": {variant_name(options): variant}}


def variant_name(options: Options) -> str:
    if options.bpw is not None:
        return f"{options.bpw:g}bpw"
    if options.max_bytes is not None:
        return f"{options.max_bytes / 1e6:.0f}MB"
    if options.preset:
        return options.preset
    if options.mode != "affine":
        return options.mode
    return f"{options.bits}bit" if options.bits else "mixed" if options.rules else options.dtype or "float"
