"""What a recipe may say."""

import dataclasses
import difflib
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from mlx_assay.convert.options import Options
from mlx_assay.convert.record import RECIPE_FORMAT
from mlx_assay.workflow import FolderSpec


class RecipeTable(pydantic.BaseModel):
    """Keys may be in any letter case, and have `-` for `_`, as the command's flags do."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, str_strip_whitespace=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known: dict[str, Any] = {}
        for written, value in table.items():
            key = written.lower().replace("-", "_")
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {written!r}. {_hint(key, list(cls.model_fields))}")
            if key in known:
                raise ValueError(f"{key} is given twice. Keep one")
            if isinstance(value, bool) and cls.model_fields[key].annotation is not bool:
                raise ValueError(f"{key} cannot be {str(value).lower()}. Give a value, or leave it out")
            known[key] = value
        return known

    def given(self, *leaving_out: str) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True, exclude=set(leaving_out))


def _hint(key: str, valid: list[str]) -> str:
    homes = {"[variants.NAME]": _ConvertOptions, "[gates]": Gates, "[publish]": Publishing, "the top": Recipe}
    if home := next((name for name, table in homes.items() if key in table.model_fields), None):
        return f"It belongs under {home}" if home.startswith("[") else "It belongs above the first table"
    [nearest] = difflib.get_close_matches(key, valid, n=1, cutoff=0)
    return f"The nearest valid one is {nearest}"


class Gates(RecipeTable):
    """The flags of `mlx-assay verify`."""

    max_kl: Annotated[float, Field(ge=0)] | None = None
    text: str | None = None
    image: str | None = None
    audio: str | None = None
    kv_bits: int | None = None
    long: bool = False
    behaviour: bool = False


class KVCache(RecipeTable):
    """The flags of `mlx-assay kv profile`."""

    bits: int | None = None
    max_kl: Annotated[float, Field(ge=0)] | None = None
    max_size: int | str | None = None
    context: pydantic.PositiveInt | None = None


class Publishing(RecipeTable):
    repo: str
    """A pattern, in which `{model}` and `{variant}` stand for those names."""
    public: bool = False
    pull_request: bool = False


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _option(field: dataclasses.Field) -> Any:
    if field.name in ("dtype", "mode", "method", "effort", "preset"):
        return Annotated[field.type, BeforeValidator(_lower_case)]
    return Annotated[field.type, BeforeValidator(_listed)] if field.name == "rules" else field.type


# Made from Options, so that a recipe has every option of `convert` without a second list of them.
_option_fields: dict[str, Any] = {
    field.name: (_option(field), field.default) for field in dataclasses.fields(Options)
}
_ConvertOptions: Any = pydantic.create_model("ConvertOptions", __base__=RecipeTable, **_option_fields)


class Variant(_ConvertOptions):
    max_kl: Annotated[float, Field(ge=0)] | None = None
    """As the flag: the goal if the variant has no size, and else its gate."""
    gates: Gates = Gates()
    kv: KVCache | None = None

    @property
    def spec(self) -> FolderSpec:
        options, kv = self.given("max_kl", "gates", "kv"), self.kv.given() if self.kv else None
        return FolderSpec.of(options, self.max_kl, gates=self.gates.given(), kv=kv, replaces=True)


class Recipe(RecipeTable):
    format: int = Field(RECIPE_FORMAT, ge=1)
    source: str = Field(min_length=1)
    revision: str | None = None
    gates: Gates = Gates()
    publish: Publishing | None = None
    variants: dict[str, Variant] = Field(min_length=1)
