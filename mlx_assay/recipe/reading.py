"""Read a recipe, and refuse every mistake that can be seen without the model."""

import difflib
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

import pydantic

from mlx_assay.checkpoint.text import check_format, read_text
from mlx_assay.convert.record import RECIPE, RECIPE_FORMAT
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.quantize.kv.profile.search import Budget
from mlx_assay.quantize.kv.setting import check_width
from mlx_assay.recipe.schema import Gates, Recipe, Variant
from mlx_assay.units import parse_size

SHIPPED = Path(__file__).with_name("shipped")
MAX_RECIPE_CHARACTERS = 1_000_000


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("[!.]*.toml"))


def read_recipe(name: str | Path, source: str | None = None) -> Recipe:
    """From a file, a folder that holds its own, or a shipped recipe's name.

    The result has absolute paths, and the common gates are copied into each variant. `source` replaces
    the recipe's own.
    """
    path = _find(name)
    try:
        recipe = Recipe.model_validate(_parse(path))
    except pydantic.ValidationError as error:
        raise InputError(f"{path}: {_explain(error.errors()[0])}.") from error
    if len({name.lower() for name in recipe.variants}) < len(recipe.variants):
        raise InputError(f"{path}: two variants' names differ only in letter case. Rename one.")
    folder = path.resolve().parent
    if source:
        recipe.source, recipe.revision = source, None
    else:
        recipe.source = _folder_or_hub_id(recipe.source, folder)
    for label, variant in recipe.variants.items():
        try:
            _resolve(label, variant, recipe.gates, folder)
        except InputError as error:
            # Options speaks of the command's flags, which a recipe spells as keys.
            message = re.sub(r"(?<!\S)--([a-z-]+)", lambda flag: _key(flag[1]), str(error))
            raise InputError(f"{path}: variants.{label}: {message}") from error
    return recipe


def _key(flag: str) -> str:
    return {"rule": "rules", "quant-predicate": "preset"}.get(flag, flag.replace("-", "_"))


def _find(name: str | Path) -> Path:
    path = _from(Path(), name)
    shipped = str(name).lower().removesuffix(".toml")
    for candidate in (path, path / RECIPE):
        if candidate.is_file():
            return candidate
    if shipped in shipped_names():
        return SHIPPED / f"{shipped}.toml"
    nearest = difflib.get_close_matches(shipped, shipped_names(), n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Those are {', '.join(shipped_names())}."
    raise InputError(f"{name} is neither a recipe file nor a shipped recipe. {hint}")


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if len(text) > MAX_RECIPE_CHARACTERS or re.search(r"(?:\.[^.\n]*){64}", text):
        raise InputError(
            f"{path} is past a recipe's limits of 1 MB and 63 dots a line. Is it the right file?"
        )
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:80] if place else ""
        # A no-break space, as web pages have them, would look like a plain one.
        line = "".join(
            c if c.isprintable() or c == "\t" else f"<{unicodedata.name(c, ascii(c))}>" for c in line
        )
        raise InputError(
            f"{path} is not valid TOML: {error}{line and ': '}{line}\n"
            'Text and sizes go in straight quotes, as in max_size = "2 GB"; true and false are in lower case.'
        ) from error
    version = next((value for key, value in table.items() if key.lower() == "format"), RECIPE_FORMAT)
    check_format(version, RECIPE_FORMAT, path)
    return table


def _explain(error: Any) -> str:
    # pydantic adds the name of a union's member, such as `int`, to the path.
    where = ".".join(str(part) for part in error["loc"] if part not in ("int", "str"))
    if error["type"] == "value_error":
        return f"{where and f'in [{where}], '}{error['ctx']['error']}"
    if where == "variants":
        return "give each variant a table of its own, such as [variants.4bit]"
    if error["type"] == "missing":
        return f"the key {where} is missing. Add it"
    if error["type"] == "model_type":
        return f"{where} must be a table. Write [{where}], with its keys below"
    return f"{where} cannot be {error['input']!r:.60}. {error['msg'].replace('Input', 'It')}"


def _resolve(name: str, variant: Variant, common: Gates, folder: Path) -> None:
    if not re.fullmatch(r"\w([\w.-]{0,62}\w)?", name, re.ASCII):
        raise InputError("a variant names a folder and a repo. Use letters and digits, with '-', '_' or '.'.")
    variant.gates = Gates(**common.given() | variant.gates.given())
    for table, key in (
        (variant, "calibration"),
        *((variant.gates, name) for name in ("text", "image", "audio")),
    ):
        if (value := getattr(table, key)) is not None:
            path = _from(folder, value)
            if not path.is_file():
                raise InputError(
                    f"{key} names {path}, which is not a file. Paths start from the recipe's folder."
                )
            setattr(table, key, str(path.resolve()))
    if variant.adapter is not None:
        variant.adapter = _folder_or_hub_id(str(variant.adapter), folder)
    if variant.gates.kv_bits is not None:
        check_width(variant.gates.kv_bits)
    if variant.kv:
        if variant.kv.max_size is not None:
            variant.kv.max_size = parse_size(variant.kv.max_size)
        Budget(**variant.kv.given())
    variant.spec  # noqa: B018  (building it checks it)


def _folder_or_hub_id(name: str, folder: Path) -> str:
    path = _from(folder, name)
    if path.is_dir():
        return str(path.resolve())
    if name.startswith(("/", ".", "~")):
        raise InputError(f"{path} is not a folder. Paths in a recipe start from the recipe's folder.")
    return name


def _from(folder: Path, name: str | Path) -> Path:
    return user_path(folder / user_path(name))
